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
