"""What every kernel needs from the machine: Triton, a cheap launch, and the check that tensors can be launched on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import operator
import os
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from . import _torch, recompute

triton: Any
tl: Any
MISSING_TRITON: str | None = None
try:
    import triton  # type: ignore[no-redef]
    import triton.language as tl  # type: ignore[no-redef]
    from triton.tools.tensor_descriptor import TensorDescriptor

    jit = triton.jit
except Exception as error:  # Recognition and the references still work without Triton.
    MISSING_TRITON = f"triton cannot be imported\n{type(error).__name__}: {error}"
    triton, tl = None, types.SimpleNamespace(constexpr=lambda value: value)

    def jit(function: Any, **options: Any) -> Any:
        return function


# Kernel parameters come in this order. A Count never selects a compiled variant, so a new batch size compiles nothing.
if TYPE_CHECKING:
    Tile: TypeAlias = Any
    Pointer: TypeAlias = Tile
    Stride: TypeAlias = Tile
    Count: TypeAlias = Tile
    Real: TypeAlias = Tile
else:  # The compiler evaluates annotations, and takes no global that is not a constant.
    Pointer = Stride = Count = Real = Tile = tl.constexpr(None)

OptionalTensor = TypeVar("OptionalTensor", Tensor, None, Tensor | None)
Constants: TypeAlias = tuple[Hashable, ...]
Boxes: TypeAlias = tuple[tuple[int, tuple[int, ...]], ...]  # Each is a pointer's position and the shape that TMA loads.

INTERPRETED = os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")
THRESHOLDS = not INTERPRETED  # If this is set, calls that are too small to gain run stock code.
TRITON_VERSION = TorchVersion(getattr(triton, "__version__", "0"))
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN_TYPES: set[type] = {Tensor, torch.nn.Parameter}
KERNEL_NAMES: set[str] = set()  # the names that a profile shows
NOT_ON_GPU = "the tensors are not on a GPU"
# Accuracy and speed were measured with fused multiply-adds. Triton 3.9 warns of a coming new default unless we ask.
OPTIONS = {"enable_fp_fusion": True}

_REPLACEABLE = ["linear", "embedding", "layer_norm", "rms_norm", "cross_entropy", "nll_loss"]
_FUNCTIONAL, _get_functions = vars(torch.nn.functional), operator.itemgetter(*_REPLACEABLE)
_checked_functions: tuple[object, ...] = ()
_INT32_LIMIT = 2**31
_DTYPE_OR_NONE = itertools.repeat("dtype"), itertools.repeat(None)  # With these, `map` spares each launch a loop.
_IS_ROCM = torch.version.hip is not None
_interpreter_lock = threading.Lock()  # The interpreter keeps its grid position in a global.


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched."""


class Unsupported(Exception):
    """This call cannot use the kernel. It is raised before anything has been changed."""


class Declined(Unsupported):
    """Stock code is the better choice for this call, which strict mode does not count as a failure."""


class DeviceProperties(NamedTuple):
    processors: int  # streaming multiprocessors
    is_nvidia: bool
    major: int  # the major compute capability
    shared_bytes: int  # the shared memory that one Triton program may use

    @property
    def lacks_tensor_cores(self) -> bool:
        """Below compute capability 8, Triton compiles a matmul to scalar arithmetic."""
        return self.is_nvidia and self.major < 8

    @property
    def has_racy_matmuls(self) -> bool:
        """Here a matmul of 64 rows or more compiles to `tcgen05` instructions, which race before Triton 3.8.

        See triton#9871, triton#10590 and pytorch#181248.
        """
        return self.is_nvidia and self.major in (10, 11) and TRITON_VERSION < "3.8"


@functools.cache
def describe_device(device: torch.device) -> DeviceProperties:
    if device.type != "cuda":
        return DeviceProperties(processors=1, is_nvidia=False, major=0, shared_bytes=2**16)
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(properties, "shared_memory_per_block_optin", 0)
    return DeviceProperties(properties.multi_processor_count, not _IS_ROCM, properties.major, shared_bytes)


def empty_cache() -> None:
    """`torch.cuda.empty_cache()`, once every GPU on which torch holds memory is idle.

    With `expandable_segments`, torch waits for the wrong GPU before it unmaps another's memory (pytorch#196258).
    """
    for index in range(torch.cuda.device_count()):
        if torch.cuda.memory_reserved(index):  # Waiting for an unused GPU would create a context on it.
            torch.cuda.synchronize(index)
    torch.cuda.empty_cache()


@contextlib.contextmanager
def allowing_syncs() -> Iterator[None]:
    """Hides a one-time check from torch's sync debug mode, with which scripts and replay look for their own waits."""
    with contextlib.ExitStack() as stack:
        if mode := torch.cuda.get_sync_debug_mode():
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield


def watch_functional(names: frozenset[str]) -> None:
    """Makes every kernel give way to stock code while one of these is replaced in `torch.nn.functional`."""
    global _get_functions
    _REPLACEABLE.extend(sorted(names & _FUNCTIONAL.keys()))
    _get_functions = operator.itemgetter(*_REPLACEABLE)


def _is_harmless(mode: object) -> bool:
    """Whether the mode only sets a default device, or is this package's own."""
    return isinstance(mode, _torch.DefaultDeviceMode) or type(mode).__module__.startswith("liger_autopatch")


def _interference() -> str | None:
    """Names anything that records or rewrites operations, and so must see stock's."""
    global _checked_functions
    if _torch.count_dispatch_modes() or _torch.jit_tracing_state():
        return "operations are being traced"
    if _torch.count_function_modes() and not all(map(_is_harmless, _torch.function_modes())):
        return "a TorchFunctionMode is active"
    if (functions := _get_functions(_FUNCTIONAL)) != _checked_functions:
        for name, function in zip(_REPLACEABLE, functions, strict=True):
            home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or ""
            if home.partition(".")[0] not in ("torch", "deepspeed"):  # DeepSpeed's `linear` equals torch's.
                return f"torch.nn.functional.{name} has been replaced"
        _checked_functions = functions
    return None


def require_tensor_cores(device: torch.device) -> None:
    if describe_device(device).lacks_tensor_cores:
        raise Declined("below compute capability 8, Triton's matmuls do not use the tensor cores")


def require_eager() -> None:
    """Raise unless torch runs eagerly, with no tracing, foreign mode or transform."""
    if reason := _interference():
        raise Declined(reason)
    if _torch.is_transforming():
        raise Unsupported("a torch.func transform or forward-mode differentiation is active")


def _why_unreadable(tensor: Tensor, device: torch.device) -> Unsupported:
    if type(tensor) not in PLAIN_TYPES:
        return Unsupported(f"{type(tensor).__name__} is a tensor subclass")
    if tensor.dtype not in DTYPES:
        return Unsupported(f"{tensor.dtype} has no kernel")
    return Unsupported(f"the tensors are on both {device} and {tensor.device}")


def require_launchable(first: Tensor, *others: Tensor | None) -> None:
    """Raise unless a kernel can read these floating-point tensors."""
    is_cuda, device = first.is_cuda, first.device
    if type(first) not in PLAIN_TYPES or first.dtype not in DTYPES:
        raise _why_unreadable(first, device)
    for tensor in others:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES or tensor.dtype not in DTYPES or tensor.device != device
        ):
            raise _why_unreadable(tensor, device)
    if not is_cuda and not (INTERPRETED and first.is_cpu):
        raise Unsupported(NOT_ON_GPU)
    if first.is_nested or first.layout is not torch.strided:
        raise Unsupported("the tensor is nested or sparse")
    if MISSING_TRITON:
        raise KernelError(MISSING_TRITON)


class _KernelsOff(threading.local):
    is_set = False


_kernels_off = _KernelsOff()


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Makes `can_launch` false in this thread."""
    before, _kernels_off.is_set = _kernels_off.is_set, True
    try:
        yield
    finally:
        _kernels_off.is_set = before


def can_launch(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a public function can use its kernel. If not, it computes its reference."""
    if torch.compiler.is_compiling() or _torch.lacks(_torch.Feature.KERNELS):
        return False
    try:
        require_eager()
        require_launchable(first, *others)
    except (Unsupported, KernelError):
        return recompute.decide(can_launch, False)
    return recompute.decide(can_launch, not _kernels_off.is_set)


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matmul would read this tensor, given autocast."""
    if (_torch.missing or _torch.is_any_autocast_enabled()) and tensor.dtype in DTYPES:
        kind = "cuda" if tensor.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return tensor.dtype


def cast(tensor: OptionalTensor, dtype: torch.dtype) -> OptionalTensor:
    """Like `tensor.to(dtype)`, without the microsecond of CPU time that it takes even when it does nothing."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def as_rows(tensor: OptionalTensor) -> tuple[OptionalTensor, int]:
    """A tensor whose rows lie a fixed stride apart with adjacent columns, and that stride. Copies only if it must."""
    if tensor is None:
        return None, 0
    if tensor.is_contiguous():
        return tensor, tensor.shape[-1]
    rows = tensor.reshape(-1, tensor.shape[-1])
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    return rows, rows.stride(0)


def empty_rows(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor with the shape of `like`. `empty_like` takes half the CPU time of `new_empty`."""
    if like.is_contiguous() and (dtype is None or dtype == like.dtype):
        return torch.empty_like(like)
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _described(arguments: Sequence, pointers: Sequence[Tensor | None], boxes: Boxes) -> list:
    """`arguments`, which stand for the pointers, with a tensor descriptor in place of each that has a box."""
    found = list(arguments)
    for at, box in boxes:
        found[at] = TensorDescriptor.from_tensor(pointers[at], list(box))
    return found


class Kernel:
    """A Triton kernel that remembers its compiled variants, so that a launch skips Triton's argument binding."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.name = function.__name__
        KERNEL_NAMES.add(self.name)
        self.function = jit(function, do_not_specialize=[p.name for p in parameters if p.annotation == "Count"])
        self._compiled: dict[Constants, tuple] = {}

    def __call__(
        self,
        grid: tuple[int, int],
        pointers: tuple[Tensor | None, ...],
        strides: tuple[int, ...],
        scalars: tuple[float, ...],
        constants: Constants,
        warps: int,
        stages: int = 1,
        boxes: Boxes = (),
    ) -> None:
        """Launch on the device of the first pointer. `scalars` are the Counts, which must fit int32, and the Reals.

        A pointer that has a box reaches the kernel as a tensor descriptor. The constants must determine the boxes.
        """
        if not (grid[0] and grid[1]):
            return
        try:
            if INTERPRETED:
                self._interpret(grid, (*_described(pointers, pointers, boxes), *strides, *scalars, *constants))
            elif (index := pointers[0].get_device()) == _torch.current_device():  # type: ignore[union-attr]
                self._launch(index, grid, pointers, strides, scalars, constants, warps, stages, boxes)
            else:
                with torch.cuda.device(index):
                    self._launch(index, grid, pointers, strides, scalars, constants, warps, stages, boxes)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = f"kernel {self.name} could not be compiled or launched"
            raise KernelError(f"{reason}\n{type(error).__name__}: {error}") from error

    def _interpret(self, grid: tuple[int, int], arguments: tuple[object, ...]) -> None:
        import numpy

        with _interpreter_lock, numpy.errstate(all="ignore"):
            self.function[grid](*arguments)

    def _launch(
        self,
        index: int,
        grid: tuple[int, int],
        pointers: tuple[Tensor | None, ...],
        strides: tuple[int, ...],
        scalars: tuple[float, ...],
        constants: Constants,
        warps: int,
        stages: int,
        boxes: Boxes,
    ) -> None:
        addresses: Sequence = [None if pointer is None else pointer.data_ptr() for pointer in pointers]
        # The key holds all that Triton specialises on: types, 16-fold alignment, integers that are 1 or need 64 bits.
        key = (index, constants, warps, stages, *map(getattr, pointers, *_DTYPE_OR_NONE))
        if math.gcd(16, *strides, *filter(None, addresses)) != 16 or sum(strides) >= _INT32_LIMIT:
            key += (
                *[address and address & 15 for address in addresses],
                *[(stride & 15 == 0, stride == 1, stride >= _INT32_LIMIT) for stride in strides],
            )
        if boxes:
            torch.cuda.set_device(index)  # Triton's descriptors need a CUDA context, which autograd's thread may lack.
            addresses = _described(addresses, pointers, boxes)
        compiled = self._compiled.get(key)
        if compiled is None or _IS_ROCM:  # On ROCm, Triton also specialises on the size of each allocation.
            launch, given = self.function[grid], _described(pointers, pointers, boxes)
            kernel = launch(*given, *strides, *scalars, *constants, num_warps=warps, num_stages=stages, **OPTIONS)
            self._compiled[key] = (kernel.run, kernel.function, kernel.packed_metadata, kernel)
            return
        stream = _torch.current_raw_stream(index)
        run, function, metadata, _ = compiled
        run(*grid, 1, stream, function, metadata, None, None, None, *addresses, *strides, *scalars, *constants)
