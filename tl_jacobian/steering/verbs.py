"""`steer`, `ablate` and `clamp`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import real_tensor
from tl_jacobian.core.devices import converted
from tl_jacobian.core.subspace import Subspace, as_subspace
from tl_jacobian.host.ignored import check_editable, check_reached, witness_of
from tl_jacobian.host.layout import current_layout
from tl_jacobian.steering.hook import EditHook, HookList
from tl_jacobian.steering.positions import Positions, read_positions


def steer(
    direction: Float[Tensor, " d"] | Subspace,
    *,
    at: str | None = None,
    strength: float = 1.0,
    positions: Positions = None,
) -> HookList:
    """Hooks that turn the activation x into x + strength · direction.

    Args:
        direction: a vector, which is used as given and not normalised, or a subspace of one dimension.
        at: the hook point. A subspace's own site is the default.
        strength: the multiple of `direction` to add.
        positions: the tokens to edit, and by default all. It is an index, a list of them or a slice, for every
            prompt; a list for each prompt, as `[[1], [3]]`; or a boolean mask with the shape of the tokens. Indices
            count real tokens. Negative ones count back from the end of the prompt, also while generating.

    Returns:
        A list for `model.hooks(fwd_hooks=...)` or `run_with_hooks`. Lists chain with `+`.

    Example:
        >>> vector = model.W_E[model.to_single_token(" cold")]
        >>> hooks = tj.steer(vector, at="blocks.2.hook_resid_pre", strength=4, positions=-1)
        >>> logits = model.run_with_hooks("The weather today is", fwd_hooks=hooks)
    """
    vector, site = _vector_and_site(direction, at)
    factor = real_tensor("strength", strength)
    if factor.numel() != 1:
        raise ValueError(f"strength must be one number, but has shape {tuple(factor.shape)}.")
    with torch.inference_mode(False):
        step = vector * factor.item()
    chosen = read_positions(positions)
    return _hooks(EditHook("steer", site, len(step), adding(step), chosen, removes=(), values=(step,)))


def ablate(
    subspace: Subspace | Float[Tensor, "*k d"], *, at: str | None = None, positions: Positions = None
) -> HookList:
    """Hooks that remove the activation's component in a subspace.

    Args:
        subspace: a `Subspace`, or a tensor, which stands for the span of its rows.
        at, positions: as in `steer`.

    Returns:
        A list for `model.hooks(fwd_hooks=...)` or `run_with_hooks`.

    Example:
        >>> channel = tj.layer_jacobians(model, prompts, start=2).cumulative().input_subspace(4)
        >>> with model.hooks(fwd_hooks=tj.ablate(channel, positions=slice(1, None))):
        ...     loss = model(prompts[0], return_type="loss")
    """
    span, site = read_subspace(subspace, at)
    chosen = read_positions(positions)
    removes = (span,) if chosen is None else None
    values = (_spanning(subspace),)
    return _hooks(EditHook("ablate", site, len(span.basis), lambda x: -span.project(x), chosen, removes, False, values))


def clamp(
    subspace: Subspace | Float[Tensor, "*k d"],
    value: Float[Tensor, "*#batch_pos d"],
    *,
    at: str | None = None,
    positions: Positions = None,
) -> HookList:
    """Hooks that replace the activation's component in a subspace with that of `value`.

    Args:
        subspace: a `Subspace`, or a tensor, which stands for the span of its rows.
        value: a vector, or a donor run's activations, `[pos, d]` or `[batch, pos, d]`. A donor's position p goes to
            position p, and tokens past the donor's end, such as generated ones, are left alone. A donor batch with
            the shape of the prompts is taken to be padded as they are.
        at, positions: as in `steer`.

    Returns:
        A list for `model.hooks(fwd_hooks=...)` or `run_with_hooks`.

    Example:
        >>> channel = tj.layer_jacobians(model, prompts, start=2).cumulative().input_subspace(4)
        >>> donor = model.run_with_cache("It is cold")[1][channel.site]
        >>> logits = model.run_with_hooks("It is warm", fwd_hooks=tj.clamp(channel, donor))
    """
    span, site = read_subspace(subspace, at)
    with torch.inference_mode(False):
        target = real_tensor("value", value).clone()
    if not 1 <= target.ndim <= 3 or target.shape[-1] != len(span.basis):
        raise ValueError(
            f"value must be [d], [pos, d] or [batch, pos, d] with d = {len(span.basis)}, but has shape "
            f"{tuple(target.shape)}."
        )
    chosen = read_positions(positions)
    is_constant = target.ndim == 1 or target.shape[-2] == 1
    per_row = target.ndim == 3 and len(target) > 1

    def change(x: Tensor) -> Tensor:
        if x.ndim > 3 and target.ndim > 1:
            raise ValueError(f"{site} holds a vector for each head, so clamp takes one vector as its value there.")
        if is_constant:
            return span.project(_rows(target, x) - x)
        layout = current_layout(site, *x.shape[:2], from_end=False)
        donor, index = _rows(target, x, layout.copies), layout.positions
        if per_row and donor.shape[1] == layout.prompt_width:
            index = layout.columns.expand_as(index)
        elif per_row and layout.prompt_width is None and ((index >= 0) & (index != layout.columns)).any():
            raise ValueError("clamp cannot tell how a donor batch is padded from a pass that continues a padded cache.")
        index = index.to(x.device)
        covered = (index >= 0) & (index < donor.shape[1])
        matched = donor.take_along_dim((index * covered)[..., None], 1)
        return span.project(matched - x) * covered[..., None]

    removes = (span,) if is_constant and chosen is None else None
    values = (_spanning(subspace), target)
    return _hooks(EditHook("clamp", site, len(span.basis), change, chosen, removes, per_row, values))


def adding(vector: Float[Tensor, " d"]) -> Callable[[Tensor], Tensor]:
    """The change that adds `vector` to any activation, on that activation's device and in its dtype."""
    return lambda x: converted(vector, x.device, x.dtype)


def _hooks(hook: EditHook) -> HookList:
    check_editable(hook.site)
    if (witness := witness_of(hook.site)) is None:
        return [(hook.site, hook)]

    def check(x: Tensor) -> Tensor:
        check_reached(hook.site)
        return x.new_zeros(())

    return [(hook.site, hook), (witness, EditHook("check", witness, hook.width, check, None, removes=(), values=()))]


def _spanning(subspace: Subspace | Tensor) -> Float[Tensor, "k d"]:
    """The rows as they were given. Their orthonormal basis is rounded differently on different machines."""
    if isinstance(subspace, Subspace):
        return subspace.basis.T
    return torch.atleast_2d(real_tensor("subspace", subspace)).clone()


def _vector_and_site(direction: Tensor | Subspace, at: str | None) -> tuple[Float[Tensor, " d"], str]:
    """One vector and its site, from a tensor or a one-dimensional subspace."""
    if isinstance(direction, Subspace):
        span, at = read_subspace(direction, at)
        direction = span.basis.T
    vector = real_tensor("direction", direction)
    if vector.ndim == 0 or vector.numel() != vector.shape[-1]:
        raise ValueError(f"direction must be one vector, but has shape {tuple(vector.shape)}.")
    return vector.flatten(), read_site(at)


def read_direction(direction: Tensor | Subspace, at: str | None) -> tuple[Float[Tensor, " d"], str]:
    """The vector, on the CPU, and its site, for an analysis that measures an effect for each unit of it."""
    vector, site = _vector_and_site(direction, at)
    if not vector.any():
        raise ValueError("direction is zero, and steers nothing.")
    return vector.cpu(), site


def read_subspace(subspace: Subspace | Tensor, at: str | None) -> tuple[Subspace, str]:
    span = as_subspace(subspace)
    if span.of_histories:
        raise ValueError(
            "this is a history subspace, with a coordinate for each history. It is not in the residual stream, "
            "so it cannot be steered with."
        )
    return span, read_site(span.site if at is None else at)


def read_site(at: str | None) -> str:
    if not isinstance(at, str):
        raise ValueError(f"at must name a hook point, such as 'blocks.6.hook_resid_pre', but got {at!r}.")
    return at


def _rows(value: Tensor, like: Tensor, copies: int = 1) -> Tensor:
    """`value` with a row for each row of the activation, which has that many `copies` of each prompt."""
    value = converted(value, like.device, like.dtype)
    if value.ndim == 3 and len(value) > 1:
        if len(value) * copies != len(like):
            raise ValueError(
                f"clamp has a donor batch of {len(value)}, but the pass has a batch of {len(like)}. "
                "Analyses choose their own batches, so give them one donor row or one vector."
            )
        return value.repeat_interleave(copies, 0)
    return value if value.ndim == 1 else value.expand(len(like), -1, -1)
