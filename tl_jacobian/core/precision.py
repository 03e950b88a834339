"""Full float32 precision. TF32 keeps 10 bits of each factor, which would put a floor of 1e-3 under every spectrum."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# The switches belong to the process, so the first analysis to start turns them off and the last one restores them.
_lock = threading.Lock()
_restore = ExitStack()
_n_users = 0


@contextmanager
def full_precision() -> Iterator[None]:
    """For a while, let no float32 product or convolution be done in TF32 or bfloat16."""
    global _n_users
    with _lock:
        if not _n_users:
            _switch_off(_restore)
        _n_users += 1
    try:
        yield
    finally:
        with _lock:
            _n_users -= 1
            if not _n_users:
                _restore.close()


def _switch_off(restore: ExitStack) -> None:
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):  # From torch 2.9, each kind of operation has a switch of its own.
        for kind in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv):
            restore.callback(_set_precision, kind, kind.fp32_precision)
            kind.fp32_precision = "ieee"
    else:
        restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = False
    # Torch refuses to read this older switch while it disagrees with those above, so it comes second.
    restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _set_precision(kind: Any, precision: str) -> None:
    """A precision that was inherited from `torch.backends` stays inherited."""
    kind.fp32_precision = "none"
    if kind.fp32_precision != precision:
        kind.fp32_precision = precision
