"""Saving and loading: one safetensors file per result, described by JSON. See docs/file-format.md."""

from __future__ import annotations

import dataclasses
import json
import os
import uuid
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT_VERSION = 1
METADATA_KEY = "tl_jacobian"

PathLike = str | os.PathLike[str]


class Savable:
    """A dataclass that `save` writes and `load` reopens. Its class and field names are the file format."""

    types: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Savable.types.setdefault(cls.__name__, cls)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file. If that fails, an earlier file at `path` stays whole."""
        tensors: dict[str, Tensor] = {}
        description = json.dumps({"version": FORMAT_VERSION, "result": _encode(self, "", tensors)})
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
        try:
            draft.touch()
            usual_mode = draft.stat().st_mode  # safetensors would make the file unreadable to colleagues.
            save_file(tensors, draft, {METADATA_KEY: description})
            draft.chmod(usual_mode)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def load(path: PathLike) -> Any:
    """Open any result that `save` wrote. Its tensors are on the CPU."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise FileNotFoundError(f"there is no file at {source}.")
    try:
        with safe_open(source, "pt") as file:
            metadata = file.metadata() or {}
            if METADATA_KEY not in metadata:
                raise ValueError(f"{source} is a safetensors file, but tl_jacobian did not write it.")
            description = json.loads(metadata[METADATA_KEY])
            if description["version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{source} has format version {description['version']}, but this release reads up to "
                    f"version {FORMAT_VERSION}. Upgrade tl-jacobian."
                )
            with torch.inference_mode(False):
                return _decode(description["result"], file)
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{source} is truncated, damaged or not a tl_jacobian file ({error}).") from error


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    def children(items: Any) -> dict[str, Any]:
        return {key: _encode(item, f"{name}.{key}".lstrip("."), tensors) for key, item in items}

    if isinstance(value, Tensor) and value.is_complex():
        return {"complex": _encode(torch.view_as_real(value.resolve_conj()), name, tensors)}
    if isinstance(value, Tensor):
        tensor = value.detach().cpu().contiguous()
        taken = {other.untyped_storage().data_ptr() for other in tensors.values()}
        # safetensors refuses tensors that share memory.
        tensors[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in taken else tensor
        return {"tensor": name}
    if isinstance(value, pd.DataFrame):
        return {"table": {column: value[column].tolist() for column in value}}
    if dataclasses.is_dataclass(value):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {"type": type(value).__name__, "fields": children(fields)}
    if isinstance(value, dict):
        return {"dict": children(value.items())}
    if isinstance(value, list | tuple):
        return list(children(enumerate(value)).values())
    return value


def _decode(value: Any, file: Any) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, file) for item in value)
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return file.get_tensor(value["tensor"]).clone()  # The file is memory-mapped, and may be replaced.
    if "complex" in value:
        return torch.view_as_complex(_decode(value["complex"], file))
    if "table" in value:
        return pd.DataFrame(value["table"])
    if "dict" in value:
        return {key: _decode(item, file) for key, item in value["dict"].items()}
    return Savable.types[value["type"]](**{key: _decode(item, file) for key, item in value["fields"].items()})
