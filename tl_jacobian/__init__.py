"""Exact Jacobians, logit rank and factor probes for TransformerLens models."""

from tl_jacobian.core.merging import merge
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.spectrum import Spectrum
from tl_jacobian.core.storage import load
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.loading import load_model
from tl_jacobian.host.twin import untrained_twin
from tl_jacobian.jacobian.compare import compare_stacks, convergence_curve
from tl_jacobian.jacobian.compute import cumulative_jacobian, layer_jacobians
from tl_jacobian.jacobian.cumulative import CumulativeJacobian
from tl_jacobian.jacobian.recorder import record_jacobians
from tl_jacobian.jacobian.stack import JacobianStack
from tl_jacobian.jacobian.surgery import DoseResponse, schur_surgery
from tl_jacobian.steering import ablate, clamp, steer
from tl_jacobian import worlds
from tl_jacobian.factors.probe import Probe, fit_probe
from tl_jacobian.factors.report import FactorReport, probe_factors
from tl_jacobian.factors.templates import factor_subspaces
from tl_jacobian.factors.toy import load_toy, save_toy, toy_transformer
from tl_jacobian.factors.training import train_on_world
from tl_jacobian.logits.compute import logit_matrix
from tl_jacobian.logits.fitting import fit_linear_generator, fit_linear_generators
from tl_jacobian.logits.generator import LinearGenerator
from tl_jacobian.logits.matrix import LogitMatrix
from tl_jacobian.logits.samplers import sample_from_corpus, sample_from_model, sample_nonsense
from tl_jacobian.logits.toy import LowRankToy
from tl_jacobian.worlds import World
