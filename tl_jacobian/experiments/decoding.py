"""What do the surviving directions say?"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from tl_jacobian.core import plotting
from tl_jacobian.core.checks import check_int
from tl_jacobian.core.devices import precise_device, widened
from tl_jacobian.core.fallback import Failed, agree
from tl_jacobian.core.result import Table
from tl_jacobian.core.runs import progress_bar
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.experiments.extremes import TOKEN_COLUMNS, extreme_tokens
from tl_jacobian.host.identity import short_prompt
from tl_jacobian.host.model import Host
from tl_jacobian.host.parts import Norm, value_tolerance
from tl_jacobian.host.prompts import token_text
from tl_jacobian.host.readout import Readout
from tl_jacobian.host.sites import resid_site
from tl_jacobian.host.taps import Tap
from tl_jacobian.steering import read_subspace

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class ChannelTokens(Table, tag="ChannelTokens"):
    """For each `direction`, the tokens that it `promotes` and `suppresses`, in order of `place`.

    `promotion` and `suppression` are their logit changes. A singular direction's sign is arbitrary, so the two lists
    could as well be swapped. `unembedding_overlap` is with as many of the unembedding's leading directions as the
    channel has, and `chance` is that of a random channel.
    """

    unembedding_overlap: float
    chance: float

    _reading = (
        "Each row is a direction, with the tokens whose logits it lowers and raises most. Its sign is arbitrary. Any "
        "direction has such tokens, so only the overlap has a control."
    )

    def plot(self, ax: Axes | None = None, *, label: str = "", **style: Any) -> Axes:
        """Draw each direction's tokens, coloured by their logit changes, and return the axes.

        Args:
            ax: where to draw. By default, a new figure.
            label: a name for this result, which goes before the title.
            style: keywords for `imshow`.
        """
        n_directions, top = self.table["direction"].nunique(), self.table["place"].nunique()
        if ax is None:
            ax = plotting.panels(1, 1, (2.5 + 2.1 * top, 1.6 + 0.36 * n_directions))[1][0]
        title = plotting.labelled(label, self._overlap().capitalize())
        plotting.axes(ax, "suppressed tokens, then promoted tokens", "direction", title, subject=self._subject())

        def grid(low: str, high: str) -> Any:
            sides = [self.table.pivot(index="direction", columns="place", values=name) for name in (low, high)]
            return pd.concat([sides[0], sides[1].iloc[:, ::-1]], axis=1).to_numpy()

        effects = grid("suppression", "promotion")
        limit = abs(effects).max()
        image = plotting.show_grid(ax, effects, style, cmap=plotting.DIVERGING, vmin=-limit, vmax=limit)
        shades = image.to_rgba(effects)[..., :3] @ [0.3, 0.6, 0.1]
        for row, tokens in enumerate(grid("suppresses", "promotes")):
            for column, token in enumerate(tokens):
                colour = "white" if shades[row, column] < 0.5 else "black"
                text = plotting.literal(token if len(token) <= 13 else token[:12] + "…")
                ax.text(column, row, f"“{text}”", ha="center", va="center", fontsize=7, color=colour)
        ax.set_xticks([])
        ax.set_yticks(range(n_directions))
        plotting.colour_bar(ax, image, "logit change")
        return ax

    def _overlap(self) -> str:
        return (
            f"overlap with the unembedding's top directions {self.unembedding_overlap:.3f} (chance {self.chance:.3f})"
        )

    def _answer(self) -> str:
        first = self.table.iloc[0]
        return f"direction 0 runs from {first['suppresses']!r} to {first['promotes']!r}; {self._overlap()}"


def decode_channel(model: Any, channel: Subspace | Tensor, *, top: int = 5, progress: bool = True) -> ChannelTokens:
    """Read each direction of an output subspace through the final norm's gain and the centred unembedding.

    The changes are for a unit step in the normalised stream, before any softcap.

    Args:
        model: a TransformerBridge or HookedTransformer whose logits are a linear map of its final norm's output.
        channel: a subspace of the final stream, or a tensor whose rows span one.
        top: how many of the most promoted and most suppressed tokens to keep for each direction.
        progress: show a progress bar.

    Returns:
        A `ChannelTokens`, with a row for each direction and place.

    Example:
        >>> channel = tj.layer_jacobians(model, prompts, start=2).cumulative().output_subspace(4)
        >>> tokens = tj.decode_channel(model, channel).to_frame()
    """
    host = Host(model)
    span, _ = read_subspace(channel, resid_site(host.n_layers, host.n_layers))
    top = check_int("top", top, 1, host.d_vocab_out)
    with host.measuring():
        readout = Readout(host)
        norm = _final_norm(readout)
        if len(span.basis) != host.d_model:
            raise ValueError(f"{span} is not in the {host.d_model}-dimensional stream that the unembedding reads.")
        device = precise_device(readout.weight.device)
        through = torch.eye(host.d_model, dtype=torch.float64, device=device)
        if norm and norm.centres:
            through -= 1 / host.d_model
        if norm:
            through *= widened(norm.gain, device)[:, None]
        directions = through @ widened(span.basis, device)
        parts, gram = [], torch.zeros_like(through)
        with progress_bar(len(readout.weight), "Decoding", "token", progress) as bar:
            for block in readout.centred_blocks():
                rows = widened(block[:, :-1])
                parts.append(rows @ directions)
                gram.addmm_(rows.T, rows)
                bar.update(len(rows))
    effects, gram = torch.cat(parts).T, through.T @ gram @ through
    leading = Subspace(torch.linalg.eigh(gram).eigenvectors[:, -span.dim :])

    spell = partial(token_text, host)
    records = [(number, *row) for number, effect in enumerate(effects) for row in extreme_tokens(effect, top, spell)]
    table = pd.DataFrame(records, columns=["direction", *TOKEN_COLUMNS])
    return ChannelTokens(table, host.provenance(0, at=span.site), span.overlap(leading), span.chance_overlap(leading))


def _final_norm(readout: Readout) -> Norm | None:
    """The measured norm, once it and the unembedding have reproduced the logits of the model as it is hooked."""
    host = readout.host
    try:
        norm = readout.norm
        if not readout.matches_unhooked_model:
            raise Failed("its logits are not a linear map of its final norm's output")
        if not readout.reads_streams:
            streams: list[Tensor] = []
            with Tap(host.stream(host.n_layers)).attach(lambda x: streams.append(x.clone())):
                logits = host.forward(short_prompt(host))
            if not agree(readout.logits(readout.normalise(streams[0])), logits, value_tolerance(host.dtype)):
                raise Failed("an active hook changes its logits after the last block")
    except Failed as reason:
        raise ValueError(
            f"a direction of {host.name} has no fixed effect on the logits, because {reason}. "
            "Use steering_response to measure its effect on given prompts."
        ) from None
    return norm
