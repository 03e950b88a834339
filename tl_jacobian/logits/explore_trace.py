"""The interactive figure of a generation trace."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from tl_jacobian.core import interactive
from tl_jacobian.core.interactive import literal
from tl_jacobian.logits.plots import DISTRIBUTIONS
from tl_jacobian.logits.texts import quoted

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from tl_jacobian.logits.trace import GenerationTrace


def explore(trace: GenerationTrace) -> Figure:
    from plotly.graph_objects import Figure

    steps = [_step(trace, step, rows) for step, (_, rows) in enumerate(trace.candidates.groupby("step"))]
    bars, layout = steps[0]["args"]
    figure = Figure()
    for (name, colour), heights, names in zip(DISTRIBUTIONS.values(), bars["y"], bars["customdata"]):
        hover = f"%{{customdata}}<br>{name}: %{{y:.3g}}<extra></extra>"
        figure.add_bar(y=heights, customdata=names, name=name, marker_color=colour, hovertemplate=hover)
    place = {"xref": "paper", "yref": "paper", "x": 0, "y": 1, "xanchor": "left", "yanchor": "bottom", "yshift": 8}
    figure.add_annotation(text=layout["annotations[0].text"], align="left", showarrow=False, **place)
    # Bars stand at numbers, because two tokens can have one text.
    figure.update_xaxes(title="next token", tickvals=list(range(len(bars["y"][0]))), ticktext=layout["xaxis.ticktext"])
    figure.update_yaxes(title="probability", rangemode="tozero")
    figure.update_layout(
        sliders=[{"steps": steps, "currentvalue": {"prefix": "step "}, "pad": {"t": 60}}],
        height=580,
        margin={"t": 150},
        title={"y": 0.96, "yanchor": "top"},
    )
    return interactive.styled(figure, "The next token's distribution at each step", trace._subject())


def _step(trace: GenerationTrace, step: int, candidates: pd.DataFrame) -> dict[str, Any]:
    row, tokens = trace.table.iloc[step], [literal(quoted(token, 24)) for token in candidates["token"]]
    earlier = trace.table["token"].iloc[:step]
    # Without a tokenizer, a token's text is its id.
    so_far = trace.target_text + "".join(earlier) if trace.target_text else " ".join(["target", *earlier])
    caption = (
        f"After {literal(quoted(so_far, 70))} the extended fit drew <b>{literal(quoted(row['token']))}</b><br>"
        f"KL from the truth: extended fit {row['kl']:.3g}, one-step fit {row['kl_one_step']:.3g}<br>"
        f"The {len(tokens)} likeliest tokens are shown, which hold {candidates['true'].sum():.0%} of the truth"
    )
    bars = {"y": [candidates[column].tolist() for column in DISTRIBUTIONS], "customdata": [tokens] * len(DISTRIBUTIONS)}
    return {
        "label": str(step),
        "method": "update",
        "args": [bars, {"annotations[0].text": caption, "xaxis.ticktext": tokens}],
    }
