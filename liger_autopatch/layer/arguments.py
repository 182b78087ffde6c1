"""Stand-ins for a layer's arguments, with guards that hold for every batch size and length."""

from __future__ import annotations

import collections
import functools
import re
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch.batch.mask import DeferredMask, recipe_of
from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import PLAIN_TYPES
from liger_autopatch.core.tracing import decoding_cache, kv_cache
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.library import is_among, is_atom
from liger_autopatch.core.tracing.proxies import GuardSource, source_of
from liger_autopatch.core.tracing.recording import Abort
from liger_autopatch.core.tracing.sandbox import Sandbox
from liger_autopatch.core.tracing.sizes import Dim, Size
from liger_autopatch.core.tracing.traces import Trace, node_of
from liger_autopatch.core.trees import leaves_of, tensors_in
from .biases import is_only_a_bias

# A decoder and its layers get an encoder's states under the first name, and cross attention alone under the second.
ENCODER_STATES, CROSS_STATES = "encoder_hidden_states", "key_value_states"


class SizeGuess(NamedTuple):
    """A guess at which sizes vary. The guards check it, so a wrong one can only fail to record, or record again."""

    first: int = 0  # the hidden states' batch dimension, which the length follows
    folds_batch: bool = False  # Another argument has a shape such as [batch * heads, ...].
    is_long: bool = False  # The stand-ins need more tokens to tell their sizes apart.
    decoding: decoding_cache.OwnEntry | None = None  # With this, only the number of keys varies.
    encoder_states: str | None = None  # the argument that has an encoder's length, as its mask and its bias do


class LayerArguments:
    def __init__(self, sandbox: Sandbox, hidden: Tensor, guess: SizeGuess) -> None:
        self.sandbox, self.guards, self.recorder, self.guess = sandbox, sandbox.guards, sandbox.recorder, guess
        self.symbols = self.recorder.symbols
        self.guards.require(f"args[1].ndim == {hidden.ndim}")
        shape = self.guards.bind(f"{self.guards.bind('args[1]')}.shape")
        dims = range(guess.first, min(guess.first + 2, hidden.ndim - 1) if guess.decoding is None else 0)
        self._leading = {
            dim: self.symbols.declare(f"{shape}[{dim}]", hidden.shape[dim], guess.is_long and dim == dims[-1])
            for dim in dims
        }
        self.guards.require(f"0 in {shape}", 0 in hidden.shape)
        self._is_in_shared = False
        self._broadcast: list[str] = []  # first sizes that may be 1 or the batch size
        self._name, self._encoder = "", ""  # the argument that is being admitted, and the symbol of an encoder's length
        self._has_flat_rows = False  # A mask has said that a bias will have the batch's length, and not the row's.
        self._squares: list[tuple[Node, str]] = []  # what may be a bias, and the guard that it has the layer's length

    @property
    def encoder_length(self) -> int | None:
        return self.symbols.primes.get(self._encoder)

    def admit(self, value: object, key: int | str, name: str) -> object:
        """`key` is the argument's position or keyword."""
        self._name, label = name, f"its argument {name}"
        self._has_flat_rows |= (recipe := recipe_of(value)) is not None and recipe.structure.ranges.rows is not None
        expression = f"kwargs[{key!r}]" if isinstance(key, str) else f"args[{key}]"
        if is_atom(value) and not (isinstance(key, str) and type(value) is int and self.guess.decoding is None):
            return self.sandbox.admit(value, expression, label)
        step = self.recorder.add_step("input", key, None, (), {})
        if type(value) is int:  # A number such as `num_items_in_batch` is only passed on, and keeps changing.
            number = self.guards.bind(expression)
            self.guards.require(f"type({number}) is int")
            self.symbols.real[number] = value
            return Size(self.symbols, Dim(value, number), step)
        return self._admit(value, expression, label, key, step)

    def _admit(self, value: object, expression: str, label: str, key: int | str | None, step: Node | None) -> object:
        guards = self.guards
        if is_atom(value):
            return self.sandbox.admit(value, expression, label)
        source = GuardSource(self.sandbox, value, guards.bind(expression), label)
        if type(value) in PLAIN_TYPES or type(value) is DeferredMask:  # Only some batches' masks are deferred.
            kind, plain = f"type({source.variable})", guards.constant(PLAIN_TYPES)
            guards.require(f"{kind} in {plain} or {kind} is {guards.constant(DeferredMask)}")
        else:
            guards.require_same(f"type({source.variable})", type(value))
        if isinstance(value, Tensor):
            return self._admit_tensor(source, value, key, step)
        if kv_cache.is_cache(value):
            is_known = kv_cache.is_dynamic(value) or kv_cache.is_pair(value)
            if key is None or self.sandbox.cache_key is not None or not is_known:
                raise kv_cache.refusal(value)
            self.sandbox.cache_key = key
        if type(value) in (tuple, list, dict):

            def admit_item(index: object, item: object, expression: str) -> object:
                return self._admit(item, expression, label, None, self.recorder.item_step(step, index, None))

            stand_in = self.sandbox.copy_container(source, admit_item, is_shared=key is not None)
        elif isinstance(value, tuple) and tensors_in(value):
            raise Abort(f"{label} is a {type(value).__name__}, whose tensors cannot be watched")
        else:
            stand_in = self.sandbox.admit(value, expression, label)
            if isinstance(value, collections.UserDict) and (proxied := source_of(stand_in)):
                proxied.lazy["data"] = functools.partial(self._admit_shared, proxied)
        if step is not None:
            self.recorder.passed[id(stand_in)] = stand_in, step
        return stand_in

    def _admit_shared(self, source: GuardSource) -> object:
        """A `UserDict`'s items are guarded only once the layer uses it, so that the other layers share one plan."""
        assert isinstance(source.value, collections.UserDict)
        data = GuardSource(self.sandbox, source.value.data, self.guards.bind(f"{source.variable}.data"), source.label)
        self.guards.require(f"type({data.variable}) is dict")

        def admit_item(_key: object, item: object, expression: str) -> object:
            return self._admit(item, expression, source.label, None, None)

        self._is_in_shared = True
        with _torch.disable_torch_function():
            copy = self.sandbox.copy_container(data, admit_item, is_shared=True)
        self._is_in_shared = False
        shared = self.sandbox.shared
        shared.label = f"{source.label} or reads from it"
        shared.nodes += filter(None, map(node_of, leaves_of(copy)))
        return copy

    def _admit_tensor(self, source: GuardSource, tensor: Tensor, key: int | str | None, step: Node | None) -> Tensor:
        self.sandbox.require_plain(source, tensor)
        shape = self.guards.bind(f"{source.variable}.shape")
        self.guards.require(f"len({shape}) == {tensor.ndim}")
        length = self._side_of_square(tensor) if key != 1 else None
        own = range(1 if length else tensor.ndim)
        dims = tuple(self._admit_size(tensor, dim, f"{shape}[{dim}]", key == 1) for dim in own)
        if length:
            self.guards.require_size(f"{shape}[1] == {tensor.shape[1]} and {shape}[2] == {shape}[3]")
            dims += Dim.constant(tensor.shape[1]), *[self.symbols.product(self.symbols.primes[length])] * 2
        zeros = torch.zeros([dim.size for dim in dims], dtype=tensor.dtype, device=tensor.device)
        node = self.recorder.add_node("input", key, zeros, (), {})
        if length:
            self._squares.append((node, f"{shape}[3] == {length}"))
        if step is not None:
            step.value = node.value
        return self.sandbox.make_stand_in(source, zeros, Trace(node, step, dims))

    def _side_of_square(self, tensor: Tensor) -> str | None:
        """The length's symbol, if this could be a bias with a value for each head, query and key."""
        length = next(reversed(self._leading.values()), None)
        if length is None or "bias" not in self._name or self._is_encoders() or not tensor.is_floating_point():
            return None
        is_square = tensor.ndim == 4 and tensor.shape[2] == tensor.shape[3]
        return length if is_square and (self._has_flat_rows or tensor.shape[3] == self.symbols.real[length]) else None

    def _is_encoders(self) -> bool:
        states = self.guess.encoder_states
        return states == CROSS_STATES or (states == ENCODER_STATES and self._name.startswith("encoder_"))

    def _admit_size(self, tensor: Tensor, dim: int, expression: str, is_hidden: bool) -> Dim:
        symbols, real, own = self.symbols, tensor.shape[dim], self.guess.decoding
        if own is not None and dim == tensor.ndim - 1 and is_among(tensor, tuple(own.masks)):
            return decoding_cache.key_count(self.sandbox).dim
        if not is_hidden and (length := self._length_before(tensor, dim)):
            self.guards.require_size(f"{expression} == {length} + 1")
            return Dim(symbols.primes[length] + 1, f"({length} + 1)")
        name = self._leading.get(dim) if is_hidden else self._symbol_for(tensor, dim, expression)
        if name is None:
            self.guards.require_size(f"{expression} == {real}")
            return Dim.constant(real)
        factor = real // symbols.real[name] if real else 1
        if not is_hidden and (dim, real) == (0, 1) and name == self._leading.get(self.guess.first):
            self._broadcast.append(f"{expression} == {name}")
            self.guards.require_size(f"{expression} in (1, {name})")
        elif not is_hidden:
            self.guards.require_size(f"{expression} == {name}" + f" * {factor}" * (factor != 1))
        return symbols.product(symbols.primes[name] * factor)

    def _length_before(self, tensor: Tensor, dim: int) -> str | None:
        """The length's symbol, if these are running counts: integers, with one more in a row than there are tokens."""
        length = next(reversed(self._leading.values()), None)
        is_row = dim == tensor.ndim - 1 > 0 and tensor.dtype in (torch.int32, torch.int64)
        return length if length and is_row and tensor.shape[dim] == self.symbols.real[length] + 1 else None

    def _symbol_for(self, tensor: Tensor, dim: int, expression: str) -> str | None:
        """Which of the call's sizes this one is, or None for a constant."""
        names, real, size = list(self._leading.values()), self.symbols.real, tensor.shape[dim]
        is_data = tensor.is_floating_point() or tensor.is_complex()
        if not names or not size:
            return None
        batch, length = names[0], names[-1]
        if dim == 0 and tensor.ndim > 1 and size == real[batch]:
            return batch
        if self._is_encoders() and (tensor.ndim, dim) == (
            (3, 1) if self._name == self.guess.encoder_states else (4, 3)
        ):
            self._encoder = self._encoder or self.symbols.declare(expression, size)
            if size == real[self._encoder]:
                return self._encoder
        if self._is_in_shared and dim != tensor.ndim - 2:  # Keys and values are [batch, heads, length, width].
            return None
        # The last size of a (length, width) or (batch, length, width) table is a width, even if it equals the length.
        is_last_of_table = is_data and tensor.ndim in (2, 3) and dim == tensor.ndim - 1
        is_width = is_last_of_table and real[length] > 1 and tensor.shape[dim - 1] == real[length]
        is_head = (size == 1 or self._is_encoders()) and (tensor.ndim, dim) == (4, 1)
        if size == real[length] and not is_width and not is_head:
            return length
        if dim == 0 and self.guess.folds_batch and size > 1 and size % real[batch] == 0:
            return batch
        if tensor.ndim == 1 and not is_data:  # An example is the starts of packed documents.
            return self.symbols.declare(expression, size)
        return None

    def finish(self) -> None:
        """Adds the guards that depend on what the code did."""
        for node, has_length in self._squares:  # On a flat row, attention's bias keeps the batch's own length.
            if node in self.recorder.measured or not is_only_a_bias(node, self.recorder.nodes):
                self.guards.require_size(has_length)
        # A size of 1 that was taken for the batch size must really be it, if the code compared batch sizes.
        batch = self._leading.get(self.guess.first)
        if batch and any(re.search(rf"\b{batch}\b", condition) for condition in self.symbols.compared):
            for condition in self._broadcast:
                self.guards.require(condition)
