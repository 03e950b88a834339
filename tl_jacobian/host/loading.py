"""Loading a pretrained model on whichever host is installed."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import torch

from tl_jacobian.host.versions import has_bridge


def load_model(name: str, *, device: str | None = None, dtype: torch.dtype = torch.float32) -> Any:
    """A pretrained model with unprocessed weights: a bridge on TransformerLens 4, else a HookedTransformer."""
    if has_bridge():
        from transformer_lens.model_bridge import TransformerBridge

        return TransformerBridge.boot_transformers(name, device=device, dtype=dtype).eval()
    from transformer_lens import HookedTransformer

    return HookedTransformer.from_pretrained_no_processing(name, device=device, dtype=dtype).eval()


def quiet_host() -> None:
    """Silence the loaders' progress bars and notices for the rest of the process, as a command should."""
    from transformers.utils import logging as hf_logging

    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
