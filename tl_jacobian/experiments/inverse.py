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
from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.core.gradients import depends_on, pull_back
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.experiments.edits import EditSite
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import Prompts, read_prompt, token_text
from tl_jacobian.logits.columns import centred
from tl_jacobian.steering import HookList, Positions, adding, read_positions, read_site, read_subspace, steer
from tl_jacobian.steering.positions import read_edited_prompts

SHRINKING_STEPS, MAX_STEPS = 15, 30

# From an edit's coordinates to the chosen logits and a function that gives their Jacobian.
Linearise = Callable[[Float[Tensor, " k"]], tuple[Float[Tensor, " token"], Callable[[], Float[Tensor, "token k"]]]]


@dataclass(frozen=True, eq=False, repr=False)
class SmallestEdit(Table, tag="SmallestEdit"):
    """The `vector` to add at `site`, at the prompt's `positions`, which are None for all of them.

    The table has a row for each `token`: the `wanted` and `achieved` change in its centred logit, and the
    `log_prob_change` that comes with it. `could_be_shorter` says that the search ended before it reached a local
    minimum of the norm, which happens for large changes.
    """

    vector: Float[Tensor, " d"]
    site: str
    positions: tuple[int, ...] | None
    could_be_shorter: bool = False

    _reading = (
        "The achieved changes are the real model's under the edit. The vector is the shortest that was found nearby, "
        "and a shorter one may exist elsewhere."
    )

    def hooks(self) -> HookList:
        """The edit, as a list for `model.hooks(fwd_hooks=...)` or `run_with_hooks`."""
        return steer(self.vector, at=self.site, positions=self.positions)

    def _answer(self) -> str:
        worst = self.table.iloc[int((self.table["achieved"] - self.table["wanted"]).abs().to_numpy().argmax())]
        which = f", the worst of {len(self.table):,} tokens" * (len(self.table) > 1)
        caveat = "; a shorter edit exists" * self.could_be_shorter
        return (
            f"norm {self.vector.norm():.3g} at {self.site} moves {worst['token']!r} by {worst['achieved']:.3g} "
            f"(wanted {worst['wanted']:.3g}{which}){caveat}"
        )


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
    progress: bool = True,
) -> SmallestEdit:
    """The shortest vector at `at`, optionally `within` a subspace, that adds `change` to the logits of `tokens`.

    The logits are those at the prompt's last token, less their mean over the vocabulary: otherwise the shortest edit
    would raise them all alike, and change no probability. Without `refine` this is the first-order answer, J⁺·change.
    With it, Gauss-Newton steps go on until the real logits move as asked, to a locally shortest edit.

    Args:
        model: a TransformerBridge or HookedTransformer. It is measured as it is hooked now.
        prompt: one prompt, in any form.
        tokens: the tokens whose logits should move, as ids or as texts of one token each.
        change: how far each should move, as one number or one for each token.
        at: the hook point. The site of `within` is the default.
        within: a subspace, or a tensor whose rows span one, to which the vector is confined.
        positions: where in the prompt the vector is added, as in `steer`.
        refine: go on from the first-order answer until the real logits move as asked.
        progress: count the steps in a progress bar.

    Returns:
        The `vector`, its `hooks()`, and a table of what it achieves.

    Example:
        >>> edit = tj.smallest_edit(model, "The weather today is", " cold", 0.1, at="blocks.2.hook_resid_pre")
        >>> logits = model.run_with_hooks("The weather today is", fwd_hooks=edit.hooks())
    """
    host = Host(model)
    span, site = (None, read_site(at)) if within is None else read_subspace(within, at)
    texts, (chosen, *_) = read_edited_prompts(host, prompt, read_positions(positions))
    if len(texts) != 1:
        raise ValueError(f"prompt must be one sequence, but got {len(texts)}.")
    ids = _read_tokens(host, tokens)
    wanted = widened(real_tensor("change", change), CPU).flatten()
    if len(wanted) not in (1, len(ids)):
        raise ValueError(f"change must be one number or one for each of the {len(ids)} tokens, but has {len(wanted)}.")
    wanted = wanted.expand(len(ids))

    with host.measuring(), progress_bar(0, "Solving", "step", progress) as bar:
        batch = torch.tensor(texts, device=CPU)
        width = host.read(batch, {site: host.tap(site)})[site].shape[-1] if span is None else len(span.basis)
        check_fits(
            f"the derivatives of {len(ids):,} logits",
            8 * len(ids) * (len(ids) + host.d_vocab_out + 4 * width),
            "Pass fewer tokens.",
        )
        editor = EditSite(host, site, width, chosen, last_only=True)
        prepared = editor.prepare(batch)
        basis = None if span is None else widened(span.basis, CPU)

        def lift(coordinates: Float[Tensor, " k"]) -> Float[Tensor, " d"]:
            return (coordinates if basis is None else basis @ coordinates).to(host.work_dtype)

        def linearise(coordinates: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
            with torch.enable_grad():
                source = lift(coordinates).clone().requires_grad_()
                logits = editor.centred_logits(prepared, source, ids)[0]
            if not depends_on(logits, source):
                raise editor.off_path()
            bar.update()

            def jacobian() -> Tensor:
                rows = pull_back(logits, source, torch.eye(len(ids), dtype=logits.dtype, device=logits.device))
                return rows.double() if basis is None else rows.double() @ basis

            return widened(logits.detach(), CPU), jacobian

        noise = 8 * torch.finfo(host.dtype).eps
        coordinates, is_long = _solve(linearise, width if span is None else span.dim, wanted, refine, noise)
        vector = lift(coordinates)
        clean, edited = (widened(x[0, -1]) for x in editor.each(prepared, [torch.zeros_like, adding(vector)]))
    table = {
        "token": [token_text(host, token) for token in ids],
        "wanted": wanted.numpy(),
        "achieved": centred(edited - clean)[ids].tolist(),
        "log_prob_change": (edited.log_softmax(-1) - clean.log_softmax(-1))[ids].tolist(),
    }
    provenance = host.provenance(1, at=site, within=None if span is None else span.dim, refine=bool(refine))
    return SmallestEdit(pd.DataFrame(table), provenance, vector, site, chosen, is_long)


def _solve(
    linearise: Linearise, size: int, wanted: Float[Tensor, " token"], refine: bool, noise: float
) -> tuple[Float[Tensor, " k"], bool]:
    """The edit, and whether the search gave up shortening it."""
    edit = torch.zeros(size, dtype=torch.float64, device=CPU)
    start, differentiate = linearise(edit)
    jacobian = differentiate()
    first_order = torch.linalg.pinv(jacobian, rtol=1e-6) @ wanted
    if (jacobian @ first_order - wanted).norm() > 1e-4 * wanted.norm():
        raise ValueError(
            f"no edit in these {size} directions moves the {len(wanted)} logits as asked. Choose fewer tokens, "
            "a larger subspace, or another site or position."
        )
    if not refine:
        return first_order, False

    missing, allowed = wanted, 1e-4 * wanted.norm() + noise * start.norm()
    recent: list[tuple[Tensor, Tensor]] = []
    for step in range(MAX_STEPS):
        inverse = torch.linalg.pinv(jacobian, rtol=1e-6)
        idle = edit - inverse @ (jacobian @ edit)  # The part that moves none of the logits.
        is_long = bool(idle.norm() > 1e-2 * edit.norm())
        shrinking = step < SHRINKING_STEPS and is_long
        if missing.norm() <= allowed and not shrinking:
            return edit, is_long
        move = inverse @ missing - 0.5 * shrinking * idle
        if shrinking:
            closing_in = recent and move.norm() < recent[-1][1].norm() and idle.norm() < 0.3 * edit.norm()
            recent = [*(recent[-3:] if closing_in else []), (edit, move)]
            move = _extrapolated(recent)
            move = move + inverse @ (missing - jacobian @ move)
        for _ in range(10):
            logits, differentiate = linearise(trial := edit + move)
            if (start + wanted - logits).norm() < max(missing.norm(), 0.05 * shrinking * wanted.norm()):
                break
            move = move / 2
        else:
            if not shrinking:  # Not even a short step helps.
                break
        edit, jacobian, missing = trial, differentiate(), start + wanted - logits
    raise ValueError(
        f"no edit was found that moves the logits by {wanted.tolist()}; the last try moved them by "
        f"{(wanted - missing).tolist()}. Ask for a smaller change, or pass refine=False for the first-order edit."
    )


def _extrapolated(recent: Sequence[tuple[Tensor, Tensor]]) -> Float[Tensor, " k"]:
    """Anderson's acceleration: from the last few edits and their moves, the move to where they would vanish."""
    edits, moves = (torch.stack(vectors, 1).diff() for vectors in zip(*recent))
    last = recent[-1][1]
    return last - (edits + moves) @ (torch.linalg.pinv(moves, rtol=1e-3) @ last)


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
