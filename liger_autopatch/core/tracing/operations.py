"""Names one torch operation, and runs it on stand-ins or refuses it. It draws no random number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from liger_autopatch.core.runtime import matmul_dtype
from liger_autopatch.core.trees import leaves_of, map_leaves, tensors_in
from .graph import Args, Kwargs
from .recording import Abort

_SPELLINGS = {
    **dict.fromkeys("to float half bfloat16 double bool int long type type_as".split(), "cast"),
    **dict.fromkeys(("truediv", "rtruediv", "rdiv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("rmul", "multiply"), "mul"),
    **dict.fromkeys(("rsub", "subtract"), "sub"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("view_as", "reshape_as"), "reshape"),
    **{"radd": "add", "negative": "neg", "clip": "clamp", "split_with_sizes": "split"},
}
_IN_PLACE = frozenset(f"i{name}" for name in "add sub mul div truediv floordiv mod pow and or xor".split())
_VALUE_READS = frozenset(
    "item tolist index numpy array contains equal allclose is_nonzero nonzero argwhere "
    "unique unique_consecutive masked_select bincount repr format".split()
)
_EFFECTS = frozenset("backward register_hook retain_grad record_stream batch_norm instance_norm set delete".split())
_RANDOM = frozenset(
    "randint randint_like randperm bernoulli normal multinomial poisson binomial gumbel_softmax rrelu native_dropout "
    "geometric cauchy log_normal random multi_head_attention_forward lstm gru rnn_tanh rnn_relu".split()
)
_ZEROS_FOR = {"rand": torch.zeros, "randn": torch.zeros, "rand_like": torch.zeros_like, "randn_like": torch.zeros_like}
_INDEXING = frozenset(
    "getitem setitem embedding gather take take_along_dim index_select index_add index_copy index_fill index_put "
    "scatter scatter_add scatter_reduce one_hot".split()
)
# Any other operation that is given a lone integer tensor may take it as a size, and so read it on the CPU.
_TAKE_SCALARS = frozenset(
    "add sub mul div floordiv mod neg pow eq ne lt le gt ge where cast clamp maximum minimum unsqueeze".split()
)
_VIEWS = frozenset("t T mT transpose permute view getitem unsqueeze squeeze expand detach data chunk split".split())
_LARGEST_COPY = 1 << 24  # elements


def operation_name(function: Any) -> str:
    """One name for all spellings of an operation. In-place operators end in an underscore, as such methods do."""
    name = getattr(function, "__name__", str(function))
    if name in ("__bool__", "__int__", "__float__", "__complex__"):
        return f"conversion to {name[2:-2]}"
    name = function.__self__.__name__ if name == "__get__" else name
    name = name[2:-2] if name.startswith("__") else name
    return f"{name[1:]}_" if name in _IN_PLACE else _SPELLINGS.get(name, name)


def require_pure(name: str, args: Args, kwargs: Kwargs) -> None:
    """Refuse an operation whose effect, or whose result's shape, depends on a tensor's values."""
    leaves = leaves_of((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    base = name.removesuffix("_")
    bounds = [bound for leaf in leaves if type(leaf) is slice for bound in (leaf.start, leaf.stop, leaf.step)]
    has_mask = base in ("getitem", "setitem", "index_put") and any(
        isinstance(leaf, Tensor) and leaf.dtype in (torch.bool, torch.uint8) for leaf in leaves_of(args[1])
    )
    if (
        name in _VALUE_READS
        or name.startswith("conversion")
        or (has_mask and (name == "getitem" or isinstance(args[-1], Tensor)))
        or any(isinstance(bound, Tensor) for bound in bounds)
        or (name == "where" and len(leaves) == 1)
        or (name == "one_hot" and kwargs.get("num_classes", args[-1] if len(args) > 1 else -1) == -1)
        or (name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs)
        or (name in ("tensor", "new_tensor", "tensor_split") and len(tensors) > (name != "tensor"))
        or (base not in _TAKE_SCALARS and any(not x.ndim and not x.is_floating_point() for x in tensors))
        or (name in ("arange", "full", "linspace") and tensors)
    ):
        raise Abort(f"it reads a tensor's value on the CPU ({base})")
    if base in _EFFECTS or (name == "embedding" and kwargs.get("max_norm") is not None):
        raise Abort(f"it has an effect besides its result ({base})")
    if base in _RANDOM or kwargs.get("generator") is not None:
        raise Abort(f"it draws random numbers in a way that cannot be recorded ({base})")


def compute(name: str, function: Callable[..., object], args: Args, kwargs: Kwargs, limits_memory: bool) -> object:
    """A result with the right shapes and dtypes. Its values mean nothing."""
    if "dropout" in name or name in ("uniform_", "exponential_"):
        x = args[0] if args else kwargs["input"]
        is_active = kwargs.get("p", 1) and kwargs.get("training", len(args) < 2)
        return x.clone() if is_active and not kwargs.get("inplace") and name[-1] != "_" else x
    if name in _ZEROS_FOR:
        return _ZEROS_FOR[name](*args, **kwargs)  # type: ignore[operator]
    if (shape := _matmul_shape(name, args, kwargs)) is not None:
        x = args[name in ("addmm", "baddbmm")] if args else kwargs["query"]
        return torch.zeros(shape, dtype=matmul_dtype(x), device=x.device)
    tensors = tensors_in((args, kwargs))
    if name in ("cast", "contiguous") and args[0].ndim and not any(args[0].stride()):
        one = args[0].new_zeros(())
        result: Any = function(one, *args[1:], **kwargs)
        return args[0] if result is one else result.expand(args[0].shape)
    is_lookup = name in _INDEXING and len(tensors) > 1  # A table's rows are small, but whole experts are not.
    large = [x for x in tensors if limits_memory and x.numel() > _LARGEST_COPY]
    if large and (any(x.ndim > 2 for x in large) if is_lookup else name not in _VIEWS):
        raise Abort(f"it runs {name} on a whole weight, which would take too much memory to record")
    if name.removesuffix("_") in _INDEXING:  # An index out of range would be fatal on a GPU.
        first = name not in ("embedding", "one_hot")
        args = (*args[:first], *map_leaves(args[first:], _in_range))
        kwargs = map_leaves(kwargs, _in_range)
    return function(*args, **kwargs)


def _in_range(value: object) -> object:
    is_index = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
    return torch.zeros_like(value) if is_index and isinstance(value, Tensor) else value


def _matmul_shape(name: str, args: Args, kwargs: Kwargs) -> tuple[int, ...] | None:
    """Matmuls are not run: they would copy their weights, and make cuBLAS or cuDNN allocate for this thread."""
    if name == "scaled_dot_product_attention":
        given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
        return (*given["query"].shape[:-1], given["value"].shape[-1])
    if name == "linear" and len(args) > 1 and args[1].ndim == 2:
        left, right = args[0].shape, args[1].shape[::-1]
    elif name in ("matmul", "mm", "bmm") and len(args) == 2 and args[1].ndim > 1:
        left, right = args[0].shape, args[1].shape
    elif name in ("addmm", "baddbmm") and len(args) == 3:
        left, right = args[1].shape, args[2].shape
    else:
        return None
    if left[-1] != right[-2]:
        raise ValueError(f"cannot multiply {tuple(left)} by {tuple(right)}")
    rank = max(len(left), len(right)) - 2 if len(left) > 1 else len(right) - 2
    batches = [(1,) * (rank - len(shape[:-2])) + tuple(shape[:-2]) for shape in (left, right)]
    return (*map(max, *batches), *left[-2:-1], right[-1])
