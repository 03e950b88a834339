"""Pretend "cuda:N" and "mps" devices, to test where tensors are placed without the hardware.

Tensors stay on the CPU, and each storage is tagged with the device that it stands for. A torch function mode
answers `.device` from the tag, and checks every call by the real backends' rules. A fault is noted and the call
goes on, so that one run lists every bad line. Backward passes and numerical differences are not simulated.
"""

import sys
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
WIDE = (torch.float64, torch.complex128)
MISSING_ON_MPS = {"linalg_eig", "linalg_eigvals", "linalg_eigh", "linalg_eigvalsh"}
MAY_CROSS = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "expand_as",
    "view_as",
    "is_set_to",
    "backward",
}
MEMORY = {"mem_get_info": (2**32, 2**32), "memory_reserved": 0, "memory_allocated": 0, "synchronize": None}


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _home(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(_storage(tensor), "pretends", tensor.device)


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else device


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.pretends = _named(device)


class FakeDevices(TorchFunctionMode):
    """`faults` counts each (line, problem). `default` stands for `torch.set_default_device`.

    `copied_to_cpu` counts the numbers that left an accelerator, and `solved_on` the devices that LAPACK calls ran on.
    """

    def __init__(self, default=None):
        super().__init__()
        self.default, self.faults, self.copied_to_cpu, self.solved_on = default, Counter(), 0, Counter()

    def __enter__(self):
        self._patches = ExitStack()
        self._patches.enter_context(mock.patch("torch.Generator", _Generator))
        for name, value in MEMORY.items():
            self._patches.enter_context(mock.patch(f"torch.cuda.{name}", return_value=value))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "grad":
            return self._grad(func, args, kwargs)
        if self.default and func in _device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE or self.default  # `with torch.device(...)` overrides a default.
        given = _tensors((args, kwargs))
        if name in ("__getitem__", "__setitem__"):
            device = self._indexed(name, args)
        else:
            device = _home(given[0]) if name in MAY_CROSS else self._common(name, given)
        if kwargs.get("device") is not None and name != "_parse_to":
            device = _named(kwargs["device"])
            kwargs["device"] = device if device.type == "meta" else CPU
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return self._move("to", args[0], device, kwargs.get("dtype"))
        self._check_backend(name, device, kwargs.get("generator"))
        result = func(*args, **kwargs)
        inputs = [_storage(tensor) for tensor in given]
        for tensor in _tensors(result):
            if not any(_storage(tensor) is storage for storage in inputs):
                self._place(tensor, device)
        return result

    def _check_backend(self, name, device, generator):
        if generator is not None and getattr(generator, "pretends", CPU).type != device.type:
            self._fault(f"{name} on {device} with a generator for another device")
        if name in ("numpy", "__array__") and device != CPU:
            self._fault(f"{name} of a tensor on {device}")
        if name in MISSING_ON_MPS and device.type == "mps":
            self._fault(f"MPS has no {name}")
        if name.startswith(("linalg_eig", "linalg_svd")):
            self.solved_on[device.type] += 1

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name == "device":
            return _home(tensor)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{_home(tensor).type}"
        return self._place(getter(tensor), _home(tensor)) if name == "grad" else getter(tensor)

    def _grad(self, func, args, kwargs):
        for pair in zip(_tensors(args[0]), _tensors(kwargs.get("grad_outputs"))):
            self._common("autograd.grad", pair)
        homes = [_home(x if isinstance(x, Tensor) else args[0][0]) for x in args[1]]  # x may be a GradientEdge.
        return tuple(g if g is None else self._place(g.clone(), home) for g, home in zip(func(*args, **kwargs), homes))

    def _indexed(self, name, args):
        device, indices = _home(args[0]), [index for index in _tensors(args[1]) if index.ndim]
        for index in indices:
            if _home(index) not in (CPU, device):
                self._fault(f"an index on {_home(index)} into a tensor on {device}")
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        if indices or any(isinstance(part, list) for part in parts):  # Plain slices copy, and may cross devices.
            self._common(name, _tensors((args[0], args[2:])))
        return device

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        source = _home(tensor)
        device, dtype = {"cpu": CPU, "cuda": _named("cuda")}.get(name, source), tensor.dtype
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                device, dtype = _home(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device) or type(value) is int:
                device = _named(value)
        if source.type == "mps" and device == CPU and dtype in WIDE and tensor.dtype not in WIDE:
            self._fault("MPS casts before it copies: move to the CPU first, then widen")
        if device.type == "mps" and tensor.dtype in WIDE and tensor.requires_grad and torch.is_grad_enabled():
            self._fault("the backward pass of this move casts to float64 on MPS")
        if source != CPU and device == CPU:
            self.copied_to_cpu += tensor.numel()
        real = device if device.type == "meta" else CPU
        return self._place(tensor.to(real, dtype, copy=copy or device != source), device)

    def _common(self, name, given):
        """The one device of a call's tensors. A scalar on the CPU goes with any."""
        devices = list(dict.fromkeys(_home(x) for x in given if x.ndim or _home(x) != CPU))
        if len(devices) > 1:
            self._fault(f"{name} mixes {' and '.join(map(str, devices))}")
        return devices[0] if devices else CPU

    def _place(self, tensor, device):
        if tensor is not None and device.type in ("cuda", "mps"):
            _storage(tensor).pretends = device
            if device.type == "mps" and tensor.dtype in WIDE:
                self._fault(f"MPS has no {tensor.dtype}")
        return tensor

    def _fault(self, problem):
        """Note the problem at the package's innermost line, and at the library line below it if it arose there."""
        frame, below = sys._getframe(), ""
        while frame:
            module = frame.f_globals.get("__name__", "")
            passes_on = frame.f_code.co_name == "__torch_function__" or module.split(".")[0] in ("torch", "einops")
            if module.startswith("tl_jacobian") and not passes_on:
                break
            if not (below or passes_on or module == __name__):
                below = f" via {module}:{frame.f_lineno}"
            frame = frame.f_back
        self.faults[f"{module}:{frame.f_lineno}{below}" if frame else below.strip(), problem] += 1
