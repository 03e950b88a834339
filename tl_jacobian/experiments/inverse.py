"""The smallest edit that moves chosen logits by chosen amounts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core.checks import check_fits, check_int, real_tensor
from tl_jacobian.core.gradients import pull_back
from tl_jacobian.core.result import Table
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.experiments.edits import EditSite
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, read_prompt, token_text
from tl_jacobian.logits.columns import centred
from tl_jacobian.steering import HookList, Positions, read_positions, read_site, read_subspace, steer
from tl_jacobian.steering.positions import read_edited_prompts

SHRINKING_STEPS, MAX_STEPS = 15, 30

# From an edit's coordinates to the chosen logits and their Jacobian.
Linearise = Callable[[Float[Tensor, " k"]], tuple[Float[Tensor, " token"], Float[Tensor, "token k"]]]


@dataclass(frozen=True, eq=False, repr=False)
class SmallestEdit(Table, tag="SmallestEdit"):
    """The `vector` to add at `site`. The table has each token's `wanted` and `achieved` centred logit change."""

    vector: Float[Tensor, " d"]
    site: str
    positions: tuple[int, ...] | None

    def hooks(self) -> HookList:
        return steer(self.vector, at=self.site, positions=self.positions)

    def __repr__(self) -> str:
        return f"SmallestEdit(norm {self.vector.norm():.3g} at {self.site})"


def smallest_edit(
    model: Any,
    prompt: Prompts,
    tokens: int | str | Sequence[int | str] | Tensor,
    change: float | Sequence[float] | Tensor,
    *,
    at: str | None = None,
    within: Subspace | Tensor | None = None,
    positions: Positions = -1,
    refine: bool = True,
) -> SmallestEdit:
    """The shortest vector at `at`, optionally `within` a subspace, that adds `change` to the logits of `tokens`.

    The logits are those at the prompt's last token, less their mean over the vocabulary: otherwise the shortest edit
    would raise them all alike, and change no probability. Without `refine` this is the first-order answer, J⁺·change.
    With it, Gauss-Newton steps go on until the real logits move as asked, to a locally shortest edit.

    Args:
        prompt: one prompt, in any form.
        tokens: the tokens whose logits should move, as ids or as texts of one token each.
        change: how far each should move, as one number or one for each token.
        at: the hook point. The site of `within` is the default.
        within: a subspace, or a tensor whose rows span one, to which the vector is confined.
        positions: where in the prompt the vector is added, as in `steer`.

    Returns:
        The `vector`, its `hooks()`, and a table of what it achieves.

    Example:
        >>> edit = tj.smallest_edit(model, "The weather today is", " cold", 1.0, at="blocks.6.hook_resid_pre")
        >>> logits = model.run_with_hooks("The weather today is", fwd_hooks=edit.hooks())
    """
    host = Host(model)
    span, site = (None, read_site(at)) if within is None else read_subspace(within, at)
    texts, (chosen, *_) = read_edited_prompts(host, prompt, read_positions(positions))
    if len(texts) != 1:
        raise ValueError(f"prompt must be one sequence, but got {len(texts)}.")
    ids = _read_tokens(host, tokens)
    wanted = real_tensor("change", change).cpu().double().flatten()
    if len(wanted) not in (1, len(ids)):
        raise ValueError(f"change must be one number or one for each of the {len(ids)} tokens, but has {len(wanted)}.")
    wanted = wanted.expand(len(ids))

    with host.measuring():
        batch = torch.tensor(texts)
        width = host.read(batch, {site: host.tap(site)})[site].shape[-1] if span is None else len(span.basis)
        check_fits(
            f"the derivatives of {len(ids):,} logits",
            8 * len(ids) * (len(ids) + host.d_vocab_out + 4 * width),
            "Pass fewer tokens.",
        )
        editor = EditSite(host, site, width, chosen, last_only=True)
        prepared = editor.prepare(batch)

        def lift(coordinates: Tensor) -> Tensor:
            return coordinates if span is None else span.basis.cpu().double() @ coordinates

        def linearise(coordinates: Tensor) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                source = coordinates.clone().requires_grad_()
                logits = centred(editor.differentiable(prepared, lift(source), source))[0, ids]
            return logits.detach().cpu().double(), pull_back(logits, source, torch.eye(len(ids)).to(logits))

        noise = 8 * torch.finfo(host.dtype).eps
        vector = lift(_solve(linearise, width if span is None else span.dim, wanted, refine, noise))
        clean, edited = (x[0, -1].cpu().double() for x in editor.each(prepared, [torch.zeros_like, vector.to]))
    table = {
        "token": [token_text(host, token) for token in ids],
        "wanted": wanted.numpy(),
        "achieved": centred(edited - clean)[ids].numpy(),
        "log_prob_change": (edited.log_softmax(-1) - clean.log_softmax(-1))[ids].numpy(),
    }
    provenance = host.provenance(1, at=site, within=None if span is None else span.dim, refine=bool(refine))
    return SmallestEdit(pd.DataFrame(table), provenance, vector.to(host.work_dtype), site, chosen)


def _solve(
    linearise: Linearise, size: int, wanted: Float[Tensor, " token"], refine: bool, noise: float
) -> Float[Tensor, " k"]:
    edit = torch.zeros(size, dtype=torch.float64)
    start, jacobian = linearise(edit)
    first_order = torch.linalg.pinv(jacobian, rtol=1e-6) @ wanted
    if (jacobian @ first_order - wanted).norm() > 1e-4 * wanted.norm():
        raise ValueError(
            f"no edit in these {size} directions moves the {len(wanted)} logits as asked. Choose fewer tokens, "
            "a larger subspace, or another site or position."
        )
    if not refine:
        return first_order

    missing, allowed = wanted, 1e-4 * wanted.norm() + noise * start.norm()
    for step in range(MAX_STEPS):
        inverse = torch.linalg.pinv(jacobian, rtol=1e-6)
        idle = edit - inverse @ (jacobian @ edit)  # The part that moves none of the logits.
        shrinking = step < SHRINKING_STEPS and idle.norm() > 1e-2 * edit.norm()
        if missing.norm() <= allowed and not shrinking:
            return edit
        move = inverse @ missing - 0.5 * shrinking * idle
        for _ in range(10):
            logits, trial_jacobian = linearise(trial := edit + move)
            if (start + wanted - logits).norm() < max(missing.norm(), 0.05 * shrinking * wanted.norm()):
                break
            move = move / 2
        else:
            if not shrinking:  # Not even a short step helps.
                break
        edit, jacobian, missing = trial, trial_jacobian, start + wanted - logits
    raise ValueError(
        f"no edit was found that moves the logits by {wanted.tolist()}; the last try moved them by "
        f"{(wanted - missing).tolist()}. Ask for a smaller change, or pass refine=False for the first-order edit."
    )


def _read_tokens(host: Host, tokens: Any) -> list[int]:
    listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    ids = []
    for token in listed if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]:
        if isinstance(token, str):
            pieces = read_prompt(host, token, "token", continuation=True)
            if len(pieces) != 1:
                raise ValueError(
                    f"{token!r} is {len(pieces)} tokens. Pass single tokens, which often start with a space."
                )
            token = pieces[0]
        ids.append(check_int("each token", token, 0, host.d_vocab_out - 1))
    if not ids:
        raise ValueError("tokens is empty. Pass at least one.")
    return ids
