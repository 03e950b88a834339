"""Saving and loading: one safetensors file per result, described by JSON. See docs/file-format.md."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tl_jacobian.core.files import replacing

FORMAT_VERSION = 2
METADATA_KEY = "tl_jacobian"
CHECKSUM_KEY = "tl_jacobian_checksum"

PathLike = str | os.PathLike[str]


class Savable:
    """A dataclass that `save` writes and `load` reopens.

    A subclass takes two keywords, as in `class Stack(Savable, tag="Stack", added_options={"frozen": False})`:

    - `tag` names the type in files, and never changes. It defaults to the class's name.
    - `added_options` lists the options of its provenance that older files lack, with the value that those runs
      had. `load` fills them in, so that old results still merge with new ones.

    A new field needs a default. Any other change needs a new FORMAT_VERSION and a `_migrate`.
    """

    types: ClassVar[dict[str, type[Savable]]] = {}
    _tag: ClassVar[str]
    _added_options: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls, tag: str | None = None, added_options: Mapping[str, Any] | None = None) -> None:
        cls._tag = tag or cls.__name__
        cls._added_options = {**cls._added_options, **(added_options or {})}
        owner = Savable.types.get(cls._tag, cls)
        if owner.__module__ == cls.__module__:  # A module that is reloaded defines its classes again.
            Savable.types[cls._tag] = cls
        elif not issubclass(cls, owner):
            raise TypeError(f"the tag {cls._tag!r} belongs to a class in {owner.__module__}. Pass another tag=.")

    @classmethod
    def _migrate(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        """Today's fields, from those in a file of the older format `version`. Nested results are already migrated."""
        return fields

    def save(self, path: PathLike) -> None:
        """Write this result to the safetensors file `path`, which `load` reopens.

        If that fails, as on a full disk, it raises OSError and an earlier file at `path` stays whole.
        """
        writer = _Writer()
        description = json.dumps({"version": FORMAT_VERSION, "result": writer.encode(self, "")}, default=_plain)
        metadata = {METADATA_KEY: description, CHECKSUM_KEY: checksum(description, writer.tensors)}
        target = Path(path).expanduser()
        try:
            with replacing(target) as draft:
                save_file(writer.tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {target}: {error}") from error


def load(path: PathLike) -> Savable:
    """Open the result that `save` wrote to `path`, in this release or an earlier one.

    It has the type that was saved, and its tensors are on the CPU. A file that is damaged, foreign or from a newer
    release raises ValueError.
    """
    location = Path(path).expanduser()
    if not location.is_file():
        raise FileNotFoundError(f"there is no file at {location}.")
    try:
        with safe_open(location, "pt") as file, torch.inference_mode(False), torch.device("cpu"):
            metadata = file.metadata() or {}
            if METADATA_KEY not in metadata:
                raise ValueError(f"{location} is a safetensors file, but tl_jacobian did not write it.")
            description = json.loads(metadata[METADATA_KEY])
            version = description["version"]
            if version > FORMAT_VERSION:
                raise _newer(location, f"format version {version}")
            # Cloned, because the file is memory-mapped and may be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            checked = version > 1 or CHECKSUM_KEY in metadata
            if checked and metadata[CHECKSUM_KEY] != checksum(metadata[METADATA_KEY], tensors):
                raise ValueError(f"{location} is damaged: its contents do not match its checksum. Restore or redo it.")
            return _Reader(location, version, tensors).decode(description["result"])
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{location} is truncated, damaged or not a tl_jacobian file ({error}).") from error


def checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    """The CRC-32 of the description, and of each tensor's name, dtype, shape and bytes."""
    total = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        label = json.dumps([name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)])
        total = zlib.crc32(label.encode(), total)
        total = zlib.crc32(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


class _Writer:
    """Turns a result into JSON values, and collects the tensors that they name."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._storages: set[int] = set()

    def encode(self, value: Any, name: str) -> Any:
        def child(key: Any, item: Any) -> Any:
            return self.encode(item, f"{name}.{key}" if name else key)

        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, Tensor) and value.is_complex():
            return {"complex": self.encode(torch.view_as_real(value.resolve_conj()), name)}
        if isinstance(value, Tensor):
            return {"tensor": self._keep(value, name)}
        if isinstance(value, pd.DataFrame):
            return {"table": {key: self._column(value[key], f"{name}.{key}") for key in value}}
        if isinstance(value, Savable) and dataclasses.is_dataclass(value):
            fields = {field.name: child(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)}
            known = {"added_options": list(value._added_options)} if value._added_options else {}
            return {"type": value._tag, "fields": fields, **known}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"dict": {key: child(key, item) for key, item in value.items()}}
        if isinstance(value, dict):  # JSON would turn the keys into strings.
            return {"pairs": self.encode(list(value.items()), name)}
        if not isinstance(value, list | tuple | range):
            return value
        if value and _are_integers(value):
            return {"integers": self.encode(torch.tensor(value, device="cpu"), name)}
        rows = [row for row in value if isinstance(row, list | tuple) and _are_integers(row)]
        if rows and len(rows) == len(value):
            joined = torch.from_numpy(np.fromiter(itertools.chain.from_iterable(rows), np.int64))
            return {"rows": self.encode(joined, name), "lengths": child("lengths", [len(row) for row in rows])}
        return [child(index, item) for index, item in enumerate(value)]

    def _column(self, column: pd.Series, name: str) -> Any:
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "bif":
            return self.encode(torch.from_numpy(column.to_numpy().copy()), name)
        return column.tolist()

    def _keep(self, value: Tensor, name: str) -> str:
        tensor = value.detach().resolve_neg().cpu().contiguous()
        if tensor.untyped_storage().data_ptr() in self._storages:
            tensor = tensor.clone()  # safetensors refuses tensors that share memory.
        self._storages.add(tensor.untyped_storage().data_ptr())
        while name in self.tensors:  # A dict's keys can hold dots.
            name += "'"
        self.tensors[name] = tensor
        return name


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Rebuilds a result from its JSON values. Those of format 1 are a subset of today's."""

    location: Path
    version: int
    tensors: dict[str, Tensor]

    def decode(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(map(self.decode, value))
            case {"tensor": name}:
                return self.tensors[name]
            case {"complex": parts}:
                return torch.view_as_complex(self.decode(parts))
            case {"integers": tensor}:
                return tuple(self.decode(tensor).tolist())
            case {"rows": joined, "lengths": lengths}:
                numbers = iter(self.decode(joined).tolist())
                return tuple(tuple(itertools.islice(numbers, length)) for length in self.decode(lengths))
            case {"table": columns}:
                cells = {key: c if isinstance(c, list) else self.decode(c).numpy() for key, c in columns.items()}
                return pd.DataFrame(cells)
            case {"dict": items}:
                return {key: self.decode(item) for key, item in items.items()}
            case {"pairs": pairs}:
                return dict(self.decode(pairs))
            case dict():
                return self._result(value)
        return value

    def _result(self, value: dict[str, Any]) -> Savable:
        tag = value["type"]
        if tag not in Savable.types:
            raise _newer(self.location, f"a result of type {tag!r}")
        kind: Any = Savable.types[tag]
        fields = {key: self.decode(item) for key, item in value["fields"].items()}
        if self.version < FORMAT_VERSION:
            fields = kind._migrate(fields, self.version)
        if unknown := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
            raise _newer(self.location, f"a {tag} with the field {min(unknown)!r}")
        known = value.get("added_options", ())
        if added := {name: default for name, default in kind._added_options.items() if name not in known}:
            provenance = fields["provenance"]
            fields["provenance"] = provenance.with_options(**added | provenance.options)
        return kind(**fields)


def _are_integers(items: Any) -> bool:
    return all(type(item) is int and -(2**63) <= item < 2**63 for item in items)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be saved. Use numbers, text, tensors, tuples and dicts.")


def _newer(location: Path, what: str) -> ValueError:
    return ValueError(f"{location} has {what}, which this release does not know. Upgrade tl-jacobian.")
