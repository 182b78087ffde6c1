"""The stock script that samples from a model: nothing here knows of any provider's kernels."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from transformers import CompileConfig, LogitsProcessorList

from benchmarks.generation.workloads import Request
from benchmarks.harness import device
from benchmarks.training.batches import PAD_TOKEN, Batch
from benchmarks.training.step import seeded_model
from benchmarks.training.workloads import Workload


@dataclass(frozen=True)
class Generation:
    """One finished call. Its times are on the clock of `time.monotonic`, which all processes share."""

    start: float
    prefilled: float  # The first token's logits were ready at this time.
    end: float
    tokens: int
    sequences: torch.Tensor  # [rows, prompt + tokens]
    mask: torch.Tensor  # [rows, prompt + tokens]
    last_logits: torch.Tensor | None  # [rows, vocabulary], if the call was observed

    @property
    def token_seconds(self) -> float:
        return (self.end - self.prefilled) / (self.tokens - 1)


class Observer:
    """A logits processor that changes nothing, and keeps the latest logits. GRPO has no processor of its own."""

    def __init__(self, on_token: Callable[[int], None] = lambda _: None) -> None:
        """`on_token` is given each token's index, between computing its logits and sampling it."""
        self.on_token, self.seen = on_token, 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.on_token(self.seen)
        self.seen += 1
        self.logits = scores
        return scores


def draw_prompts(workload: Workload, length: int) -> Batch:
    """The first row is full. Each other row is padded on the left, by up to a third of the length."""
    generator = torch.Generator().manual_seed(0)
    padding = torch.randint(1, length // 3 + 1, (workload.batch, 1), generator=generator)
    padding[0] = 0
    mask = torch.arange(length) >= padding
    tokens = torch.randint(workload.shape.vocabulary, mask.shape, generator=generator)
    return {"input_ids": tokens.where(mask, PAD_TOKEN), "attention_mask": mask.long()}


def compile_options() -> dict[str, Any]:
    """On a GPU, a static cache is all that transformers needs to compile the one-token call."""
    if device.on_gpu():
        return {"cache_implementation": "static"}
    config = CompileConfig(backend="aot_eager", mode="default")  # The C++ compiler would take minutes.
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


class Script:
    def __init__(self, workload: Workload, is_compiled: bool = False) -> None:
        self.workload = workload
        self.model = seeded_model(workload)
        self.options = {
            "do_sample": True,
            "top_k": 0,
            "use_cache": True,
            "pad_token_id": PAD_TOKEN,
            # The loop looks for this token at every step, as GRPO's does, but no row can ever sample it.
            "eos_token_id": workload.shape.vocabulary,
            **(compile_options() if is_compiled else {"disable_compile": True}),
        }

    def autocast(self) -> torch.autocast:
        return torch.autocast(device.name(), torch.bfloat16, enabled=self.workload.autocast)

    def generate(self, request: Request, observer: Observer | None = None) -> Generation:
        prompts = {name: value.to(device.name()) for name, value in draw_prompts(self.workload, request.prompt).items()}
        processors, prefilled = LogitsProcessorList([observer] if observer else []), []

        def note_prefill(*_: object) -> None:
            hook.remove()
            device.synchronize()
            prefilled.append(time.monotonic())

        hook = self.model.get_output_embeddings().register_forward_hook(note_prefill)
        torch.manual_seed(0)
        device.synchronize()
        start = time.monotonic()
        with torch.no_grad(), self.autocast():
            sequences = self.model.generate(
                **prompts, **self.options, max_new_tokens=request.tokens, logits_processor=processors
            )
        device.synchronize()
        end = time.monotonic()
        if (tokens := sequences.shape[1] - request.prompt) != request.tokens:
            raise ValueError(f"generate stopped after {tokens} of {request.tokens} tokens")
        mask = F.pad(prompts["attention_mask"], (0, request.tokens), value=1)
        return Generation(start, prefilled[0], end, tokens, sequences, mask, observer.logits if observer else None)

    def recompute(self, generation: Generation, rows: int) -> Any:
        """The model's outputs for the last token of the first rows, from one pass over all the tokens before it."""
        tokens, mask = generation.sequences[:rows, :-1], generation.mask[:rows, :-1]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        with torch.no_grad(), self.autocast():
            return self.model(
                input_ids=tokens, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1
            )
