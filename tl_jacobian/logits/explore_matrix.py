"""The interactive figure of a logit matrix."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_jacobian.core import interactive, plotting
from tl_jacobian.core.checks import check_int
from tl_jacobian.core.devices import CPU, widened
from tl_jacobian.core.display import count
from tl_jacobian.core.interactive import literal
from tl_jacobian.logits.decomposition import spread_ranks
from tl_jacobian.logits.plots import colour_limit
from tl_jacobian.logits.texts import named, quoted

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tl_jacobian.logits.matrix import LogitMatrix

Selection = int | Sequence[int]
# The page holds every cell once for each rank, at about six bytes.
MOST_NUMBERS = 5_000_000
CURVE_POINTS = 200


class Window:
    """The cells that are drawn. Where the logits were not kept, a cell is their root mean square over the tokens."""

    def __init__(self, matrix: LogitMatrix, histories: Selection, futures: Selection, columns: Selection) -> None:
        self.matrix, self.has_tokens = matrix, matrix.token_ids is not None
        n_histories, n_futures, width = matrix.entries.shape
        self.rows = _select("histories", histories, n_histories)
        self.futures = [0] if matrix._is_gram_only else _select("futures", futures, n_futures)
        self.columns = _select("columns", columns, width) if self.has_tokens else list(range(width))
        self.n_cells = len(self.rows) * len(self.futures) * (len(self.columns) if self.has_tokens else 1)

    def entries(self) -> Float[Tensor, "history future column"]:
        """The window's columns, for every history."""
        futures, columns = (torch.tensor(x, device=CPU) for x in (self.futures, self.columns))
        return widened(self.matrix.entries[:, futures[:, None], columns], CPU)

    def cells(self, entries: Float[Tensor, "row future column"]) -> Float[Tensor, "row cell"]:
        if self.has_tokens:
            return entries.flatten(1)
        pooled = len(self.matrix.futures) if self.matrix._is_gram_only else 1
        return entries.norm(dim=-1) / math.sqrt(pooled * self.matrix._width)

    def row_names(self) -> list[str]:
        matrix = self.matrix
        return [
            f"history {row}: {literal(named(matrix.histories, matrix.history_texts, row, 80))}" for row in self.rows
        ]

    def cell_names(self) -> list[str]:
        matrix = self.matrix
        if matrix._is_gram_only:
            return ["all futures"]
        names = [f"future {future}: {name}" for future, name in zip(self.futures, self.future_names(60))]
        if matrix.token_ids is None:
            return names

        def token_name(token: int) -> str:
            return f"token {token}" + (f": {literal(quoted(matrix.token_texts[token]))}" if matrix.token_texts else "")

        return [
            f"{name}<br>column {column}, {token_name(ids[column])}"
            for name, ids in zip(names, matrix.token_ids[self.futures].tolist())
            for column in self.columns
        ]

    def future_names(self, width: int) -> list[str]:
        if self.matrix._is_gram_only:
            return ["all futures"]
        return [literal(named(self.matrix.futures, self.matrix.future_texts, future, width)) for future in self.futures]

    def left_out(self) -> str:
        matrix = self.matrix
        shown = f"The maps show {len(self.rows):,} of {count(len(matrix.histories), 'history', 'histories')}"
        if matrix._is_gram_only:
            return f"{shown}. This matrix keeps no single future or token, so a cell covers them all."
        shown += f" and {len(self.futures):,} of {count(len(matrix.futures), 'future')}"
        if self.has_tokens:
            return f"{shown}, with {len(self.columns):,} of {count(matrix._width, 'token')} for each."
        return f'{shown}. columns="all" keeps no single token, so a cell covers them all.'


def explore(matrix: LogitMatrix, window: Window, ranks: Iterable[int] | None) -> Figure:
    from plotly.subplots import make_subplots

    chosen = _read_ranks(ranks, matrix._largest_rank)
    if window.n_cells * (len(chosen) + 3) > MOST_NUMBERS:
        raise ValueError(
            f"{window.n_cells:,} cells at {count(len(chosen), 'rank')} are too many for a page. "
            "Pass fewer histories=, futures=, columns= or ranks=."
        )
    entries, left = window.entries(), matrix._svd[0][:, : max(chosen)].cpu()
    shown, coordinates = entries[window.rows], left.T @ entries.flatten(1)
    varying = window.cells(shown - entries.mean(0) if len(entries) > 1 else shown)
    limit = colour_limit(varying)

    def rounded(cells: Tensor) -> list[list[float]]:
        return (cells.round(decimals=2 - math.floor(math.log10(limit))) + 0.0).tolist()  # + 0.0 turns −0 into 0.

    residuals = [
        rounded(window.cells(shown - (left[window.rows, :rank] @ coordinates[:rank]).view_as(shown))) for rank in chosen
    ]
    titles = ("The matrix" + (", less its mean row" if len(entries) > 1 else ""), "The residual at this rank")
    figure = make_subplots(
        2,
        2,
        specs=[[{}, {"rowspan": 2}], [{}, None]],
        column_widths=[0.76, 0.24],
        horizontal_spacing=0.1,
        vertical_spacing=0.08,
        subplot_titles=(titles[0], "Share of energy left out", titles[1]),
    ).update_annotations(font_size=13)
    _add_maps(figure, window, rounded(window.cells(shown)), rounded(varying), residuals[0], limit)
    lost = _add_curve(figure, matrix, chosen)
    steps = [
        {
            "label": str(rank),
            "method": "update",
            "args": [
                {"z": [residual]},
                {"annotations[3].text": _caption(matrix, rank, lost[rank]), "shapes[0].x0": rank, "shapes[0].x1": rank},
                [1],
            ],
        }
        for rank, residual in zip(chosen, residuals)
    ]
    place = {"xref": "paper", "yref": "paper", "x": 0.5, "y": 1, "yanchor": "bottom", "showarrow": False}
    figure.add_annotation(text=_caption(matrix, chosen[0], lost[chosen[0]]), yshift=46, font_size=13, **place)
    figure.add_annotation(text=window.left_out(), yshift=28, font={"size": 11, "color": plotting.GREY}, **place)
    figure.update_layout(
        sliders=[{"steps": steps, "currentvalue": {"prefix": "rank "}, "pad": {"t": 105}}],
        height=790,
        margin={"t": 150},
        title={"y": 0.97, "yanchor": "top"},
        showlegend=False,
    )
    return interactive.styled(figure, "Extended logit matrix", matrix._subject())


def _add_maps(figure: Figure, window: Window, values: Any, varying: Any, residual: Any, limit: float) -> None:
    """The axes' categories are the hover text, so that each history and token is in the page once, not in each cell."""
    unit = "centred logit" if window.has_tokens else "RMS logit"
    common = {"x": window.cell_names(), "y": window.row_names(), "coloraxis": "coloraxis"}
    whole = "" if window.matrix.is_centred else f"{unit} %{{customdata}}<br>"
    first = f"%{{y}}<br>%{{x}}<br>{whole}less the mean row %{{z}}<extra></extra>"
    figure.add_heatmap(z=varying, customdata=values, hovertemplate=first, row=1, col=1, **common)
    figure.add_heatmap(z=residual, hovertemplate="%{y}<br>%{x}<br>residual %{z}<extra></extra>", row=2, col=1, **common)
    scale = (plotting.DIVERGING, -limit) if window.has_tokens else (plotting.SEQUENTIAL, 0)
    bar = {"title": {"text": unit, "side": "right"}, "thickness": 12}
    figure.update_coloraxes(colorscale=scale[0], cmin=scale[1], cmax=limit, colorbar=bar)

    block = len(window.columns) if window.has_tokens else 1
    centres = [(number + 0.5) * block - 0.5 for number in range(len(window.futures))]
    places = list(range(0, len(window.rows), math.ceil(len(window.rows) / 6)))
    numbers = [str(window.rows[place]) for place in places]
    figure.update_xaxes(
        type="category",
        tickvals=_nudged(centres, len(varying[0])),
        ticktext=window.future_names(14),
        tickangle=30,
        col=1,
    )
    figure.update_xaxes(matches="x3", showticklabels=False, row=1, col=1)
    figure.update_xaxes(title="future" + ", with a block of tokens for each" * window.has_tokens, row=2, col=1)
    figure.update_yaxes(
        type="category",
        title="history",
        autorange="reversed",
        tickvals=_nudged(places, len(varying)),
        ticktext=numbers,
        col=1,
    )
    figure.update_yaxes(matches="y3", row=1, col=1)


def _nudged(ticks: Sequence[float], n_cells: int) -> list[float]:
    """Hovering shows a tick's text in place of the cell's, if the two are within a ten-thousandth of the axis."""
    return [tick + n_cells / 5000 for tick in ticks]


def _add_curve(figure: Figure, matrix: LogitMatrix, chosen: Sequence[int]) -> dict[int, float]:
    """Draw the share of the whole matrix's energy that each rank leaves out, and return it by rank."""
    residual = matrix.spectrum.to_frame()["residual"]
    lost = {rank: residual[rank - 1] ** 2 for rank in sorted({*spread_ranks(len(residual), CURVE_POINTS), *chosen})}
    figure.add_scatter(
        x=list(lost),
        y=list(lost.values()),
        mode="lines+markers",
        marker_size=4,
        line_color=plotting.COLOURS[0],
        hovertemplate="rank %{x} leaves out %{y:.3g} of the energy<extra></extra>",
        row=1,
        col=2,
    )
    figure.update_xaxes(
        type="log", title="rank", dtick=1 if len(residual) > 200 else "D2", tickformat=",d", row=1, col=2
    )
    shares = [share for share in lost.values() if share] or [1]
    is_narrow = shares[0] < 1e4 * shares[-1]  # Left to itself, plotly would then name nine ticks in each decade.
    figure.update_yaxes(type="log", dtick="D2" if is_narrow else None, tickformat=".1~g", row=1, col=2)
    marker = {"color": plotting.COLOURS[1], "width": 2}
    figure.add_shape(
        type="line", xref="x2", yref="y2 domain", x0=chosen[0], x1=chosen[0], y0=0, y1=1, line=marker, opacity=1
    )
    return lost


def _caption(matrix: LogitMatrix, rank: int, lost: float) -> str:
    caption = f"Rank {rank} captures {matrix.spectrum.energy(rank):.2%} of the whole matrix's energy"
    varying = 1 - (matrix.spectrum.mean_share or 0)
    if matrix.is_centred or varying < 1e-12:
        return caption
    return f"{caption}, and {max(0, 1 - lost / varying):.1%} of what the mean row leaves"


def _select(name: str, wanted: Selection, size: int) -> list[int]:
    """The first so many indices, or those given."""
    if not isinstance(wanted, Iterable) or getattr(wanted, "ndim", 1) == 0:
        return list(range(min(size, check_int(name, wanted, 1))))
    indices = [check_int(f"each of {name}", index, -size, size - 1) % size for index in wanted]
    if not indices:
        raise ValueError(f"{name} is empty. Pass a count, or at least one index.")
    return list(dict.fromkeys(indices))


def _read_ranks(ranks: Iterable[int] | None, largest: int) -> list[int]:
    if ranks is None:
        return sorted({*range(1, min(6, largest) + 1), *spread_ranks(largest, 12)})
    chosen = sorted({check_int("each rank", rank, 1, largest) for rank in ranks})
    if not chosen:
        raise ValueError("ranks is empty. Pass at least one.")
    return chosen
