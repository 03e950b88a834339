"""The host's JacobianLens, which TransformerLens has from 3.9."""

from __future__ import annotations

import importlib
from typing import Any

from tl_jacobian.core.provenance import Provenance
from tl_jacobian.host.facts import ModelFacts
from tl_jacobian.host.versions import host_class, host_version


def jacobian_lens_class() -> Any:
    try:
        return importlib.import_module("transformer_lens.tools.analysis").JacobianLens
    except (ImportError, AttributeError) as error:
        raise ValueError(f"TransformerLens {host_version()} has no JacobianLens. It needs 3.9 or later.") from error


def lens_metadata(host: ModelFacts, provenance: Provenance) -> dict[str, Any]:
    """What the host's `validate_model` and `merge` read, and what else tells one fit from another."""
    return {
        "model_name": provenance.model,
        "model_revision": getattr(host.hf_config, "_commit_hash", None) or None,
        "transformer_lens_version": host_version(),
        "model_system": host_class(host.model),
        "estimator": "jacobian_lens",
        "hook_convention": "blocks.{layer}.hook_out",
        "n_prompts": provenance.n_prompts,
        "fit_dtype": provenance.dtype,
        "target_layer": host.n_layers - 1,
        "max_seq_len": provenance.options["max_tokens"],
        "skip_first_positions": provenance.options["skip_first_positions"],
        "fitted_by": "tl_jacobian",
        "weights": provenance.weights,
        "hooks": list(provenance.edits),
        "routes": dict(provenance.routes),
    }
