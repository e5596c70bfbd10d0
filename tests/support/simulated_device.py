"""A second torch device that computes on the CPU and behaves as a GPU does in three ways.

- It refuses an operation on tensors of two devices.
- It has an autocast of its own, with CUDA's choice of dtypes for the usual operations.
- `measured` counts its operations, and each time that the host would have to wait for it.

It has no streams and no memory limit, and code behind `device.type == "cuda"` does not run on it. `install` cannot be
undone and makes this device torch's accelerator, so the tests in `simulated/` run in a process of their own.
"""

import os
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

from steelyard.model import introspect

aten = torch.ops.aten
NAME = "sim"
MEMORY = 16 * 10**9

# The host needs the result of these, or the size of their result.
_READS_VALUES = {"_local_scalar_dense", "equal", "allclose", "is_nonzero"}
_SIZE_DEPENDS_ON_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"}
_TAKES_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_AUTOCAST_TO_HALF = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "scaled_dot_product_attention")
_AUTOCAST_TO_FP32 = ("layer_norm", "softmax.int", "log_softmax.int", "softplus", "rsqrt", "exp", "log", "logsumexp")


@dataclass
class Counts:
    operations: Counter = field(default_factory=Counter)  # by name, without views
    waits: Counter = field(default_factory=Counter)  # by the line of code that waits
    modules: int = 0  # visited by `modules`, `parameters`, `train` and the like


_counts = [Counts()]
_registrations = []  # torch removes a library's operators when the `Library` object is garbage collected.


@contextmanager
def measured():
    """Yields the counts of the work that is done inside."""
    counts = Counts()

    def counting(method):  # `named_modules` and `train` call themselves for each child module.
        def visit(module, *args, **kwargs):
            counts.modules += 1
            return method(module, *args, **kwargs)

        return visit

    _counts.append(counts)
    try:
        with (
            patch.object(torch.nn.Module, "named_modules", counting(torch.nn.Module.named_modules)),
            patch.object(torch.nn.Module, "train", counting(torch.nn.Module.train)),
        ):
            yield counts
    finally:
        _counts.pop()


def _wait():
    """Counts a wait against the nearest calling line that is outside torch and this file."""
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or frame.f_globals["__name__"].startswith("torch.")):
        frame = frame.f_back
    _counts[-1].waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1


class DeviceTensor(torch.Tensor):
    """A tensor on the device, with a CPU tensor behind it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, values.shape, **layout, device=torch.device(NAME, 0))
        tensor._values_on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # In inference mode, composite operators arrive whole, and the waits inside them would go uncounted.
        result = operator.decompose(*args, **kwargs)
        return _execute(operator, *args, **kwargs) if result is NotImplemented else result

    # `Module.to` swaps such a tensor into its parameter, which keeps tied weights tied.
    def __tensor_flatten__(self):
        return ["_values_on_host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return DeviceTensor(parts["_values_on_host"])

    def __repr__(self):
        return f"{self._values_on_host} on {self.device}"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy

    def tolist(self):
        return self.cpu().tolist()

    def as_subclass(self, _):
        return self

    # The code that saves a model recognises tied weights by their addresses.
    def untyped_storage(self):
        return self._values_on_host.untyped_storage()

    def data_ptr(self):
        return self._values_on_host.data_ptr()


def _mapped(kind, function, value):
    """Applies `function` to each `kind` in an operator's arguments. torch's pytrees would take most of the time."""
    if isinstance(value, list | tuple):
        return type(value)(_mapped(kind, function, item) for item in value)
    if isinstance(value, dict):
        return {name: _mapped(kind, function, item) for name, item in value.items()}
    return function(value) if isinstance(value, kind) else value


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor)


def _execute(operator, /, *args, **kwargs):
    name = operator.overloadpacket.__name__
    target = args[0].device if name == "copy_" else kwargs.get("device")
    ends_on_host = target is not None and target.type != NAME
    if name in ("copy_", "_to_copy"):
        _count_copy(name, args, kwargs, ends_on_host)
    else:
        _check_devices(operator, name, args, kwargs)
        if _waits(name, args, kwargs):
            _wait()
    if not operator.is_view and not name.startswith("empty"):  # neither launches a kernel
        _counts[-1].operations[name] += 1

    host_args, host_kwargs = _mapped(DeviceTensor, lambda tensor: tensor._values_on_host, (args, kwargs))
    if "device" in kwargs and not ends_on_host:
        host_kwargs["device"] = torch.device("cpu")
    if name == "histc":  # CUDA's takes integers, and the CPU's does not
        return DeviceTensor(operator(host_args[0].float(), *host_args[1:], **host_kwargs).to(args[0].dtype))
    with torch._C._DisableAutocast():
        result = operator(*host_args, **host_kwargs)
    if ends_on_host or result is None:
        return result
    return return_and_correct_aliasing(operator, args, kwargs, _mapped(torch.Tensor, DeviceTensor, result))


def _count_copy(name, args, kwargs, ends_on_host):
    original = args[1] if name == "copy_" else args[0]
    non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
    # CUDA fills a slice from a number without a copy. The host must wait before it can read any download.
    is_fill = name == "copy_" and _is_on_host(original) and original.ndim == 0
    is_blocking_upload = _is_on_host(original) and not non_blocking and not is_fill
    if ends_on_host or is_blocking_upload:
        _wait()


def _check_devices(operator, name, args, kwargs):
    operands = (args, kwargs)
    if name in _TAKES_INDICES:
        operands = (args[0], args[2:])  # The indices, `args[1]`, may be on the host.
    written = kwargs.get("out", args[0]) if operator._schema.is_mutable else None

    def check(tensor):
        if _is_on_host(tensor) and (tensor.ndim or tensor is written):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME}:0 and cpu")

    _mapped(torch.Tensor, check, operands)


def _waits(name, args, kwargs):
    if name in _TAKES_INDICES:
        indices = [index for index in args[1] if index is not None]
        return any(_is_on_host(index) or index.dtype == torch.bool for index in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _READS_VALUES or name in _SIZE_DEPENDS_ON_VALUES


def _autocast(operator, dtype, /, *args, **kwargs):
    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = _mapped(DeviceTensor, cast, (args, kwargs))
        return operator(*args, **kwargs)


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.sim`. The device draws its random numbers from the CPU's generator."""

    _initialized = True
    device = stream = nullcontext

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_device_name(self, _=None):
        return "a simulated device"

    def get_device_properties(self, _=None):
        return SimpleNamespace(total_memory=MEMORY)

    def mem_get_info(self, _=None):
        return MEMORY, MEMORY

    def get_rng_state(self, _=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, _=None):
        torch.set_rng_state(state)

    def current_stream(self):  # Checkpoints are copied to the host on a stream.
        return self

    def nothing(self, *_):
        return 0

    memory_allocated = memory_reserved = max_memory_allocated = reset_peak_memory_stats = nothing
    manual_seed = empty_cache = synchronize = nothing


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def install():
    """Adds the device to torch, and returns it. Call it once, before the first backward pass."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    operators = torch.library.Library("aten", "IMPL")
    fallbacks = torch.library.Library("_", "IMPL")
    _registrations.extend([operators, fallbacks])

    # These take no `DeviceTensor` as an argument, so they never reach `__torch_dispatch__`.
    factories = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m")
    for operator in map(_operator, factories):
        operators.impl(operator, partial(_execute, operator), "PrivateUse1")

    def copy_from(original, destination, non_blocking=False):  # as in `torch.tensor(values, device=...)`
        if not original.ndim and not non_blocking:
            _wait()
        return _execute(aten.copy_.default, destination, original, non_blocking)

    operators.impl("_copy_from", copy_from, "PrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_AUTOCAST_TO_HALF, None), (_AUTOCAST_TO_FP32, torch.float32)):
        for operator in map(_operator, names):
            operators.impl(operator, partial(_autocast, operator, dtype), "AutocastPrivateUse1")

    def pin_memory(tensor):
        if not tensor.is_cpu:
            raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only dense CPU tensors can be pinned")
        return tensor.clone()

    torch.Tensor.pin_memory = pin_memory
    torch.accelerator.empty_cache = torch.sim.empty_cache  # it would look for an allocator in C++
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    os.environ["USE_HUB_KERNELS"] = "0"  # that library refuses a device that it does not know
    introspect._PLAIN_WEIGHTS.add(DeviceTensor.__name__)
    return torch.device(NAME, 0)


def hidden():
    """Returns a context in which there is no accelerator, so that Steelyard leaves a model on the CPU."""
    return patch.object(torch.accelerator, "current_accelerator", lambda check_available=False: None)
