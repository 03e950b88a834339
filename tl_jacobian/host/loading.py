"""Loading a pretrained model on whichever host is installed."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from tl_jacobian.core.storage import PathLike
from tl_jacobian.host.model import Model
from tl_jacobian.host.versions import has_bridge

_USE_THE_BRIDGE = "Upgrade to transformer-lens 4, which runs Hugging Face's own code."


def load_model(
    name: PathLike,
    *,
    revision: str | None = None,
    device: str | None = None,
    dtype: torch.dtype = torch.float32,
) -> Model:
    """Load a pretrained model with unprocessed weights, in eval mode.

    Args:
        name: a Hugging Face model name, or a folder where `save_pretrained` put a model and its tokenizer.
        revision: a branch, tag or commit on the Hub, such as Pythia's training checkpoint "step1000".
        device: such as "cpu" or "cuda"; by default, the best at hand.
        dtype: the precision of the weights.

    Returns:
        A TransformerBridge on TransformerLens 4, and a HookedTransformer on earlier versions.
    """
    folder = Path(name).expanduser()
    is_local = (folder / "config.json").is_file()
    if is_local and revision is not None:
        raise ValueError(f"{folder} is a folder, and has no revisions. Leave out the revision, or pass a Hub name.")
    if not is_local and (isinstance(name, os.PathLike) or folder.is_absolute()):
        raise ValueError(f"there is no config.json in {folder}. Pass the folder that save_pretrained wrote.")
    options = {"device": device, "dtype": dtype} | ({} if revision is None else {"revision": revision})
    if has_bridge():
        from transformer_lens.model_bridge import TransformerBridge

        # In full, or the host would take a folder called pythia-70m for its own alias of a model on the Hub.
        return TransformerBridge.boot_transformers(str(folder.absolute()) if is_local else name, **options).eval()
    if is_local:
        return _hooked_from_folder(folder.absolute(), device, dtype)
    from transformer_lens import HookedTransformer, loading_from_pretrained

    if str(name).lower() not in loading_from_pretrained.make_model_alias_map():
        raise ValueError(f"{name!r} is neither a model folder nor a name that HookedTransformer knows.")
    return HookedTransformer.from_pretrained_no_processing(name, **options).eval()


def _hooked_from_folder(folder: Path, device: str | None, dtype: torch.dtype) -> Any:
    """`from_pretrained` takes only the names on its list, but the steps that it is made of take any model."""
    from transformer_lens import HookedTransformer, loading_from_pretrained
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    cannot = f"HookedTransformer cannot reproduce the {type(original).__name__} in {folder}"
    original.config.n_ctx = getattr(original.config, "max_position_embeddings", None)  # GPT-2's old name for it.
    try:
        # Under a neutral name, because the host guesses the architecture from words in the path.
        with tempfile.TemporaryDirectory() as neutral, torch.random.fork_rng(devices=[]):
            original.config.save_pretrained(neutral)
            cfg = loading_from_pretrained.get_pretrained_model_config(
                neutral, hf_cfg=original.config.to_dict(), device=device, dtype=dtype
            )
            cfg.model_name, cfg.tokenizer_name = folder.name, str(folder)
            weights = loading_from_pretrained.get_pretrained_state_dict(neutral, cfg, original, dtype=dtype)
            model = HookedTransformer(cfg, tokenizer, move_to_device=False).eval()
        steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
        model.load_and_process_state_dict(weights, **dict.fromkeys(steps, False))
    except (NotImplementedError, ValueError, RuntimeError, AttributeError, KeyError) as error:
        raise ValueError(f"{cannot} ({error!s:.200}). {_USE_THE_BRIDGE}") from error
    # The host's conversion passes over the settings that it does not know.
    tokens = torch.linspace(0, cfg.d_vocab - 1, min(cfg.n_ctx, 32), device="cpu").long()[None]
    with torch.no_grad():
        ours, theirs = model(tokens).cpu().double(), original(tokens.to(original.device)).logits.cpu().double()
    difference = float((ours - theirs).norm() / theirs.norm())
    if not difference <= max(1e-3, 16 * torch.finfo(dtype).eps):
        raise ValueError(f"{cannot}: their logits differ by {difference:.1%}. {_USE_THE_BRIDGE}")
    model.move_model_modules_to_device()
    return model


def quiet_host() -> None:
    """Silence the loaders' progress bars and notices for the rest of the process, as a command should.

    This package's own warnings still reach stderr, once each and on one line.
    """
    from transformers.utils import logging as hf_logging

    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    shown = set()

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        # A warning's own file name is that of whoever its stacklevel blames, so look at who raised it.
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        origin = next(module for module in modules if "warnings" not in module)
        line = " ".join(str(message).split())
        if origin.split(".")[0] == "tl_jacobian" and line not in shown:
            shown.add(line)
            tqdm.write(f"tl-jacobian: warning: {line}", file=sys.stderr)

    warnings.simplefilter("default")
    warnings.showwarning = show
