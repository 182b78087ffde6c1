"""Convolutions and scans, which would run on from one document into the next.

Inside a flat body, the kernels for them are told each token's document. A mixer that has none gets the batch's own rows
and mask back, with zeros for the padding. All that is around it stays flat.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..batch.padding import RealTokens
from ..batch.separation import Separation
from ..dispatch.scope import Kwargs
from ..tracing.graph import substitute

SCAN_KERNELS = frozenset({"delta_rule", "ssm_scan", "causal_conv"})


def is_mixer(module: nn.Module) -> bool:
    """Every scan in transformers has a short convolution in front of it."""
    return any(isinstance(child, nn.Conv1d) for child in module.children())


def mixers_in(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if is_mixer(child) else mixers_in(child)


@dataclass(kw_only=True)
class FlatRow(Separation):
    real: RealTokens
    mask: Tensor  # (rows, length), as the body was given it
    mixers: int = 0  # calls that ran in rows, in the body's own mode of autograd
    with_gradients: bool
    gives_rows: bool

    def run_in_rows(self, run: Callable[[Kwargs], object], arguments: Kwargs) -> object:
        def in_rows(x: object) -> object:
            is_flat = isinstance(x, Tensor) and x.shape[:2] == (1, self.tokens)
            return self.real.scatter(x.squeeze(0)) if is_flat else x  # type: ignore[attr-defined]

        def flat(x: object) -> object:
            return self.real.gather(x) if isinstance(x, Tensor) and x.shape[:2] == self.real.shape else x

        # Reentrant checkpointing runs without gradients, and keeps no journal from which to learn the rows again.
        self.mixers += torch.is_grad_enabled() == self.with_gradients
        given = {
            name: self.mask if name == "attention_mask" else substitute(x, in_rows) for name, x in arguments.items()
        }
        return substitute(run(given), flat)

    def attach_to_copy(self, body: nn.Module) -> None:
        """For a body that is being proven or verified, in which dispatchers run stock code."""
        for mixer in mixers_in(body):
            vars(mixer)["forward"] = functools.partial(self._forward, mixer)

    def _forward(self, mixer: nn.Module, *args: object, **kwargs: object) -> object:
        forward = functools.partial(type(mixer).forward, mixer)
        arguments = dict(zip(inspect.signature(forward).parameters, args, strict=False), **kwargs)
        if "attention_mask" in inspect.signature(forward).parameters:
            arguments.setdefault("attention_mask", None)
        return self.run_in_rows(lambda given: forward(**given), arguments)
