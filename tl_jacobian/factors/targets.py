"""What a probe is asked to predict: numbers or classes, for each prompt or for each token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import real_tensor
from tl_jacobian.core.devices import CPU
from tl_jacobian.host.prompts import Tokens


@dataclass(frozen=True)
class Targets:
    """An *example* is a token that the probe reads. They run through the prompts in order.

    `values` is `[example, target]`, or with `classes` it is `[example]` and holds indices into them.
    """

    values: Tensor
    per_token: bool
    classes: tuple[Any, ...] | None = None

    @property
    def width(self) -> int:
        return len(self.classes) if self.classes else self.values.shape[1]

    def rows(self, examples: Int[Tensor, "..."]) -> Float[Tensor, "... target"]:
        """The numbers to regress on. A class is a one among zeros."""
        chosen = self.values[examples]
        return torch.nn.functional.one_hot(chosen, self.width).double() if self.classes else chosen


def read_targets(targets: Any, prompts: Sequence[Tokens]) -> Targets:
    if isinstance(targets, pd.DataFrame) and targets.shape[1] == 1:
        targets = targets.iloc[:, 0]
    is_categorical = isinstance(getattr(targets, "dtype", None), pd.CategoricalDtype)
    items = one_for_each("targets", targets, len(prompts))
    plain = [item.tolist() if getattr(item, "ndim", None) == 0 else item for item in items]
    if is_categorical or any(isinstance(item, str) for item in plain) or _are_booleans(plain):
        return _classes(plain, per_token=False)
    if all(map(_is_list_of_text, plain)):
        for index, (labels, prompt) in enumerate(zip(items, prompts)):
            if len(labels) != len(prompt):
                raise ValueError(
                    f"prompt {index} has {len(prompt)} tokens with any BOS, but {len(labels)} labels. Pass one label "
                    "for each prompt, or one for each token."
                )
        return _classes([label for labels in items for label in labels], per_token=True)

    wanted = [torch.atleast_1d(real_tensor("targets", target)).cpu().double() for target in items]
    for index, (target, prompt) in enumerate(zip(wanted, prompts)):
        expected = (len(prompt), wanted[0].shape[-1]) if wanted[0].ndim > 1 else wanted[0].shape
        if target.shape != expected:
            raise ValueError(
                f"the targets of prompt {index}, which has {len(prompt)} tokens with any BOS, must have shape "
                f"{tuple(expected)}, but have {tuple(target.shape)}."
            )
    return Targets(torch.cat([torch.atleast_2d(target) for target in wanted]), per_token=wanted[0].ndim == 2)


def one_for_each(name: str, values: Any, n_prompts: int) -> list[Any]:
    """The entries of a list, array, tensor, column or table, which must have one for each prompt."""
    if not pd.api.types.is_list_like(values) or isinstance(values, dict | set):
        raise TypeError(f"{name} must be a list with an entry for each prompt, but got {values!r:.60}.")
    if isinstance(values, Tensor):  # One copy, and not one for each entry.
        values = values.cpu()
    items = values.to_numpy().tolist() if isinstance(values, pd.DataFrame) else list(values)
    if len(items) != n_prompts:
        raise ValueError(f"there are {n_prompts:,} prompts but {len(items):,} {name}. Pass one for each prompt.")
    return items


def number_labels(name: str, labels: Sequence[Any]) -> tuple[Int[Tensor, " label"], tuple[Any, ...]]:
    """Each label's index among the distinct ones, and those in sorted order."""
    plain = [label.item() if getattr(label, "ndim", None) == 0 else label for label in labels]
    codes, distinct = pd.factorize(pd.Series(plain, dtype=object), sort=True)
    if codes.min() < 0:
        raise ValueError(f"entry {codes.argmin()} of the {name} is missing. Fill it in, or drop its prompt.")
    return torch.tensor(codes, device=CPU), tuple(distinct)


def _is_list_of_text(item: Any) -> bool:
    return pd.api.types.is_list_like(item) and not isinstance(item, Tensor) and isinstance(next(iter(item), None), str)


def _are_booleans(items: Sequence[Any]) -> bool:
    return {type(item) for item in items} - {type(None), type(pd.NA)} == {bool}


def _classes(labels: Sequence[Any], *, per_token: bool) -> Targets:
    codes, distinct = number_labels("targets", labels)
    if len(distinct) < 2:
        raise ValueError(f"every target is {distinct[0]!r}. A probe needs at least two classes.")
    # Other categories, such as the intervals of pd.cut, could not be saved.
    return Targets(codes, per_token, tuple(c if isinstance(c, int | float) else str(c) for c in distinct))
