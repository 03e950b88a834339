"""Running a pass's linear maps with the library that the closed form's own products use."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from tl_jacobian.core.products import times
from tl_jacobian.host.taps import replaced

# Below this many multiplications, a call costs more to set up than it saves.
LARGE_PRODUCT = 2**26


def fast_linears(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """For a while, let plain linear maps use `times` wherever no graph is built. Only their rounding changes."""
    plain = [module for module in modules if type(module) is nn.Linear and "forward" not in vars(module)]
    return replaced([(module, "forward", partial(_forward, module)) for module in plain])


def _forward(module: nn.Linear, x: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not x.is_cpu or x.ndim < 2 or x.numel() * module.out_features < LARGE_PRODUCT:
        return nn.Linear.forward(module, x)
    output = times(x, module.weight)
    return output if module.bias is None else output.add_(module.bias)
