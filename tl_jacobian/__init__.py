"""Exact Jacobians, logit rank and factor probes for TransformerLens models. See docs/api.md."""

from tl_jacobian import worlds
from tl_jacobian.core.fallback import SlowRouteWarning
from tl_jacobian.core.merging import merge
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.result import Result
from tl_jacobian.core.spectrum import PowerLaw, Spectrum
from tl_jacobian.core.storage import load
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.core.text import read_prompts_file, sample_passages
from tl_jacobian.experiments.ablation import ChannelAblation, ablate_channel
from tl_jacobian.experiments.communities import ResidualCommunities, residual_communities
from tl_jacobian.experiments.decoding import ChannelTokens, decode_channel
from tl_jacobian.experiments.features import ChannelOverlap, channel_overlap
from tl_jacobian.experiments.follow import follow
from tl_jacobian.experiments.followed import FollowedDirection
from tl_jacobian.experiments.inverse import SmallestEdit, smallest_edit
from tl_jacobian.experiments.maps import LayerMaps, layer_maps
from tl_jacobian.experiments.response import SteeringResponse, steering_response
from tl_jacobian.factors.probe import Probe, fit_probe
from tl_jacobian.factors.report import FactorReport, probe_factors
from tl_jacobian.factors.templates import TemplateFactors, factor_subspaces
from tl_jacobian.factors.toy import load_toy, save_toy, toy_transformer
from tl_jacobian.factors.training import TrainingHistory, train_on_world
from tl_jacobian.host.hooks import portable
from tl_jacobian.host.loading import load_model
from tl_jacobian.host.twin import untrained_twin
from tl_jacobian.jacobian.api import cumulative_jacobian, layer_jacobians, prompt_jacobians
from tl_jacobian.jacobian.compare import Convergence, StackComparison, compare_stacks, convergence_curve
from tl_jacobian.jacobian.cumulative import CumulativeJacobian
from tl_jacobian.jacobian.lens.api import fit_jacobian_lens
from tl_jacobian.jacobian.parts import RankAttribution, attribute_rank
from tl_jacobian.jacobian.per_prompt import PromptJacobians
from tl_jacobian.jacobian.prompt_ranks import PromptRanks
from tl_jacobian.jacobian.recorder import JacobianRecorder, record_jacobians
from tl_jacobian.jacobian.stack import JacobianStack
from tl_jacobian.jacobian.surgery import DoseResponse, schur_surgery
from tl_jacobian.logits.compute import logit_matrix
from tl_jacobian.logits.exponent import Exponent
from tl_jacobian.logits.fitting import fit_linear_generator, fit_linear_generators
from tl_jacobian.logits.generator import GenerationTrace, LinearGenerator
from tl_jacobian.logits.matrix import LogitMatrix
from tl_jacobian.logits.samplers import sample_from_corpus, sample_from_model, sample_nonsense
from tl_jacobian.logits.toy import LowRankToy
from tl_jacobian.reporting.page import report
from tl_jacobian.reporting.spreadsheet import write_csv
from tl_jacobian.steering import ablate, clamp, steer
from tl_jacobian.worlds import World

__all__ = [
    "ChannelAblation",
    "ChannelOverlap",
    "ChannelTokens",
    "Convergence",
    "CumulativeJacobian",
    "DoseResponse",
    "Exponent",
    "FactorReport",
    "FollowedDirection",
    "GenerationTrace",
    "JacobianRecorder",
    "JacobianStack",
    "LayerMaps",
    "LinearGenerator",
    "LogitMatrix",
    "LowRankToy",
    "PowerLaw",
    "Probe",
    "PromptJacobians",
    "PromptRanks",
    "Provenance",
    "RankAttribution",
    "ResidualCommunities",
    "Result",
    "SlowRouteWarning",
    "SmallestEdit",
    "Spectrum",
    "StackComparison",
    "SteeringResponse",
    "Subspace",
    "TemplateFactors",
    "TrainingHistory",
    "World",
    "ablate",
    "ablate_channel",
    "attribute_rank",
    "channel_overlap",
    "clamp",
    "compare_stacks",
    "convergence_curve",
    "cumulative_jacobian",
    "decode_channel",
    "factor_subspaces",
    "fit_jacobian_lens",
    "fit_linear_generator",
    "fit_linear_generators",
    "fit_probe",
    "follow",
    "layer_jacobians",
    "layer_maps",
    "load",
    "load_model",
    "load_toy",
    "logit_matrix",
    "merge",
    "portable",
    "probe_factors",
    "prompt_jacobians",
    "read_prompts_file",
    "record_jacobians",
    "report",
    "residual_communities",
    "sample_from_corpus",
    "sample_from_model",
    "sample_nonsense",
    "sample_passages",
    "save_toy",
    "schur_surgery",
    "smallest_edit",
    "steer",
    "steering_response",
    "toy_transformer",
    "train_on_world",
    "untrained_twin",
    "worlds",
    "write_csv",
]
