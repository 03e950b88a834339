"""Loading a command's model and its control, in one process or under torchrun."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tl_jacobian.cli.options import Precision
from tl_jacobian.core.checks import check_fits
from tl_jacobian.host.loading import load_model, quiet_host
from tl_jacobian.host.model import Host
from tl_jacobian.host.twin import untrained_twin


def short_name(model: str, revision: str | None) -> str:
    """The model, as part of a folder's name."""
    return Path(model).name + (f"-{revision.replace('/', '-')}" if revision else "")


def is_first_process() -> bool:
    """Under torchrun, only the first process prints and writes."""
    return not (dist.is_torchelastic_launched() and int(os.environ["RANK"]))


@contextmanager
def loaded(model: str, revision: str | None, device: str | None, dtype: Precision) -> Iterator[Any]:
    """The model. Under torchrun, the processes can share work until the block ends."""
    with _processes(device) as own_device:
        quiet_host()
        try:
            found = load_model(model, revision=revision, device=own_device, dtype=getattr(torch, dtype.value))
        except Exception as error:  # The hub, the loaders and the host each have their own kinds.
            raise ValueError(f"cannot load the model {model!r}: {error}") from error
        yield found


def twin_of(model: Any, seed: int) -> Any | None:
    """An untrained twin, or a warning and None: a model that cannot have one still gets its own answer."""
    try:
        size = sum(parameter.nbytes for parameter in model.parameters())
        check_fits("the untrained twin", size, "Pass --no-untrained.", Host(model).device)
        return untrained_twin(model, seed=seed)
    except Exception as error:  # As in loading, each library has its own kinds.
        if dist.is_initialized():  # The other processes would wait for this one.
            raise
        warnings.warn(f"going on without the untrained control: {error}", stacklevel=1)
        return None


def beside(checkpoint: Path | None, *names: str) -> Path | None:
    """The checkpoint of another of the command's runs."""
    return checkpoint and checkpoint.with_name(".".join([checkpoint.name, *names]))


@contextmanager
def _processes(device: str | None) -> Iterator[str | None]:
    """This process's device. Under torchrun it joins the others, each on a GPU of its own."""
    if not dist.is_torchelastic_launched():
        yield device
        return
    if device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    dist.init_process_group("gloo", timeout=timedelta(days=1))  # One process may still be downloading the model.
    try:
        yield device
        dist.barrier()  # Gloo can abort a process that exits straight after a reduction.
    finally:
        dist.destroy_process_group()
