"""The calls that a running hook is inside, read from the stack.

A hook is given an activation and nothing else. This is the only module that knows the names of the hosts' variables.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from tl_jacobian.host.versions import host_class

Variables = dict[str, Any]
_CACHES = ("past_key_values", "past_kv_cache", "cache_params", "cache", "state")


@dataclass(frozen=True)
class Call:
    """One forward pass. `model` is the TransformerLens model, or None if the Hugging Face one was called directly."""

    model: Any = None
    input: Any = None  # Texts, token ids or embeddings.
    tokens: Any = None
    mask: Any = None
    cache: Any = None
    position_ids: Any = None
    cache_position: Any = None
    prepend_bos: Any = None


@dataclass(frozen=True)
class Generation:
    """A generation loop. `width` counts the prompt and the tokens so far, where the loop's variables give that."""

    prompt_width: int
    width: int | None
    n_prompts: int
    mask: Tensor | None
    tokens: Tensor | None = None  # The prompts, if nothing has settled which of their tokens are padding.
    tokenizer: Any = None


def stack() -> Iterator[FrameType]:
    """The frames of the caller, innermost first."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def inside_module() -> bool:
    """Whether a torch module is running. If not, a hook is being called as a plain function."""
    return any(_module(frame) == "torch.nn.modules.module" for frame in stack())


def enclosing_calls() -> tuple[Call | None, Generation | None]:
    """The innermost pass of a whole model, and the generation loop that made it."""
    call = None
    loops: dict[str, Variables] = {}
    for frame in stack():
        module, name = _module(frame), frame.f_code.co_name
        if call and module.endswith((".hook_points", ".logits_process", ".stopping_criteria")):
            break  # The pass was made by a hook or a logits processor, and is no step of the loop around it.
        if module.startswith("transformer_lens") and (name in ("forward", "input_to_embed") or "generate" in name):
            variables = frame.f_locals
            if not host_class(variables.get("self")):
                continue
            if "generate" in name:
                return call, _lens_generation(name, variables)
            if call is None or call.model is None:
                call = _call(variables, variables["self"])
        elif module == "transformers.generation.utils":
            loops[name] = frame.f_locals
            if name == "generate":
                return call, _hugging_face_generation(loops)
        elif name == "forward" and (call is None or call.model is None) and _is_whole_model(frame):
            call = _call(frame.f_locals, None)  # The outermost has the arguments as they were given.
    return call, None


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_whole_model(frame: FrameType) -> bool:
    if not _module(frame).startswith("transformers"):
        return False
    return any(cls.__name__ == "PreTrainedModel" for cls in type(frame.f_locals.get("self")).__mro__)


def _call(variables: Variables, model: Any) -> Call:
    given = {**variables.get("kwargs", {}), **variables}
    return Call(
        model,
        _first(given, "input", "input_ids", "inputs_embeds"),
        _first(given, "input_ids", "tokens"),
        given.get("attention_mask"),
        _first(given, *_CACHES),
        given.get("position_ids"),
        given.get("cache_position"),
        given.get("prepend_bos"),
    )


def _lens_generation(name: str, variables: Variables) -> Generation:
    model = variables["self"]
    tokens = variables.get("input_tokens")
    mask = _first(variables, "initial_attention_mask", "batched_prompt_mask")
    if host_class(model) == "HookedTransformer":
        so_far, prompt_width = variables["embeds" if name == "generate" else "tokens"], variables["ctx_length"]
        tokens = tokens if name == "generate" else so_far[:, :prompt_width]
        return Generation(prompt_width, so_far.shape[1], len(so_far), mask, tokens, model.tokenizer)
    if not isinstance(tokens, Tensor):
        raise ValueError(f"the positions of the tokens under {name} are unknown. Use generate, or positions=None.")
    if mask is None:
        mask = variables.get("multimodal_kwargs", {}).get("attention_mask")  # That of a prompt of embeddings.
    width = variables["current_tokens" if name == "_generate_tokens" else "output_tokens"].shape[1]
    ids = None if tokens.is_floating_point() else tokens
    return Generation(tokens.shape[1], width, len(tokens), mask, ids, model.tokenizer)


def _hugging_face_generation(loops: dict[str, Variables]) -> Generation | None:
    start = loops["generate"]
    if "inputs_tensor" not in start:  # A custom loop.
        return None
    n_prompts, given_width = start["inputs_tensor"].shape[:2]
    mask = start["model_kwargs"].get("attention_mask")
    # The mask also covers a cache that the caller filled. One that is all ones is dropped, and its width kept.
    masked_width = getattr(start["generation_config"], "_mask_length", 0) if mask is None else mask.shape[1]
    prompt_width = max(given_width, masked_width or 0)
    if "current_length" in loops.get("_prefill", ()):
        width = loops["_prefill"]["current_length"]
    elif "_sample" in loops or "_beam_search" in loops:
        reached = loops["_sample"]["input_ids"].shape[1] if "_sample" in loops else loops["_beam_search"]["cur_len"]
        width = prompt_width + reached - start["input_ids"].shape[1]
    else:
        width = None
    return Generation(prompt_width, width, n_prompts, mask)


def _first(variables: Variables, *names: str) -> Any:
    return next((variables[name] for name in names if variables.get(name) is not None), None)
