"""Where a result came from, and whether two results measured the same thing."""

from __future__ import annotations

import dataclasses
import textwrap
from dataclasses import dataclass, field
from typing import Any

from tl_jacobian.core.display import count
from tl_jacobian.core.storage import Savable

UNKNOWN_HOOK = "unknown"
UNHOOKED = "unhooked"
DERIVATIVE = " derivative"


@dataclass(frozen=True)
class Provenance(Savable, tag="Provenance"):
    """The model, its state and the options behind a result.

    Attributes:
        model: the model's name.
        host: the model's class, and the version of TransformerLens.
        weights: a checksum of the parameters.
        processing: the weight processing in effect, such as "fold_ln".
        dtype: the precision of the weights.
        hooks: the sites that had a hook.
        options: the arguments of the call that bear on the result.
        n_prompts: how many prompts were measured.
        route: how the result was computed.
        routes: for Jacobians, each block's route, with the reason for any fallback. For a logit matrix, why any
            faster route was passed over.
        prepend_bos: whether the model puts BOS before a text.
        edits: each hook in order, with a digest of what it does, or as "unknown" if it is not one of ours.
        behaviour: a few numbers from the model's response to fixed prompts, which tell unknown hooks apart.
    """

    model: str
    host: str = ""
    weights: str = ""
    processing: tuple[str, ...] = ()
    dtype: str = ""
    hooks: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    n_prompts: int = 0
    route: str = ""
    routes: dict[str, str] = field(default_factory=dict)
    prepend_bos: bool | None = None
    edits: tuple[str, ...] = ()
    behaviour: dict[str, tuple[float, ...]] = field(default_factory=dict, repr=False)

    def subject(self) -> str:
        """The model and the sample in a few words, as reprs and figures name them."""
        sample = count(self.n_prompts, "prompt") if self.n_prompts else ""
        hooked = f"hooked at {count(len(self.hooks), 'site')}" if self.hooks else ""
        return ", ".join(filter(None, [self.model, sample, hooked]))

    def facts(self) -> dict[str, str]:
        """Each field and option that is set, as text for a person to read."""
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr and f.name != "options"}
        known = {name: value for name, value in fields.items() if value or value is False} | self.options
        return {name: textwrap.shorten(_words(value), 400, placeholder=" ...") for name, value in known.items()}

    def with_options(self, **options: Any) -> Provenance:
        """A copy that also records these `options`."""
        return dataclasses.replace(self, options={**self.options, **options})

    def difference(self, other: Provenance) -> str | None:
        """In words, the first reason why this run and `other` may not have measured the same thing, or else None."""
        if bool(self.behaviour) != bool(other.behaviour):
            return "release: 0.1 kept too little about the weights and hooks to compare them with a later run's"
        mine, theirs = (
            {"weights": p.weights, "dtype": p.dtype, "hooks": p.hooks, "what the hooks do": p.edits, **p.options}
            for p in (self, other)
        )
        for name in {**mine, **theirs}:
            if mine.get(name) != theirs.get(name):
                return f"{name}: {mine.get(name)!r} against {theirs.get(name)!r}"
        return self._difference_in_behaviour(other)

    def _difference_in_behaviour(self, other: Provenance) -> str | None:
        shared = [prompt for prompt in self.behaviour if prompt in other.behaviour]
        for prompt in shared:
            # This allows for different hardware, on which a derivative rounds more than a value.
            tolerance = 3e-2 if self.dtype.endswith("16") else 3e-3 if prompt.endswith(DERIVATIVE) else 3e-4
            if not all(abs(a - b) <= tolerance for a, b in zip(self.behaviour[prompt], other.behaviour[prompt])):
                cause = "the model's settings or adapters" if prompt == UNHOOKED else "what the hooks do"
                return f"{cause}: the two respond differently to one prompt"
        if shared == [UNHOOKED] and any(edit.endswith(UNKNOWN_HOOK) for edit in self.edits):
            return "hooks that cannot be compared, because they were recorded, or did not run on a common prompt"
        return None


def _words(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key}: {item}" for key, item in value.items())
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
