"""The models that `generate` is timed on, and how many tokens each provider generates."""

from dataclasses import dataclass
from typing import Any

from benchmarks.training import workloads as shapes
from benchmarks.training.workloads import Shape, Target, Workload

NO_CUDNN = "no-cudnn"  # This is eager without cuDNN's attention, which builds a plan for every new length.
PEERS = ("eager", NO_CUDNN, "compile")
PROMPT = 384
WITH_PROCESSOR = "processor-8"  # This workload passes a logits processor of the script's own.


@dataclass(frozen=True)
class Request:
    """The lengths of one call of `generate`."""

    prompt: int  # This includes the padding.
    tokens: int

    @property
    def mean_context(self) -> int:
        return self.prompt + self.tokens // 2


@dataclass(frozen=True)
class Schedule:
    """Providers that replay CUDA graphs are timed on `long`. The others are so slow that `short` is enough."""

    long: Request
    short_tokens: int  # The first token is not timed, since it comes from the prefill.
    first_tokens: int  # Our first call has this many, so that a capture is worth its cost.
    profiled_tokens: int

    @property
    def short(self) -> Request:
        """A longer prompt gives it the mean context of `long`."""
        return Request(self.long.mean_context - self.short_tokens // 2, self.short_tokens)


FULL = Schedule(Request(PROMPT, 257), short_tokens=25, first_tokens=96, profiled_tokens=8)
TINY = Schedule(Request(6, 7), short_tokens=5, first_tokens=4, profiled_tokens=2)


def _workload(name: str, shape: Shape, rows: int, **fields: Any) -> Workload:
    """GRPO generates in train mode, under autocast. torch.compile takes minutes, so few workloads have it as a peer."""
    defaults = {"task": "grpo", "autocast": True, "peers": ("eager",)}
    return Workload(f"{name}-{rows}", shape, rows, PROMPT, **defaults | fields)


DECODING = {
    workload.name: workload
    for workload in (
        _workload("qwen3-0.6b", shapes.QWEN3, 8, lora_rank=16, peers=PEERS, target=Target(NO_CUDNN, 20.0)),
        _workload("qwen3-1.7b", shapes.QWEN3_1_7B, 64, lora_rank=16, peers=PEERS, target=Target(NO_CUDNN, 12.0)),
        # Nothing is tuned on the rest.
        _workload("processor", shapes.QWEN3, 8, lora_rank=16),
        _workload("llama-1b", shapes.LLAMA_1B, 1, task="decode", autocast=False, peers=PEERS),
        _workload("fp32", shapes.ODD, 5, dtype="float32"),
        _workload("qlora", shapes.QWEN3_1_7B, 8, lora_rank=16, quantised=True),
        _workload("window", shapes.GEMMA3, 8, lora_rank=16),
        _workload("moe", shapes.QWEN3_MOE, 8, autocast=False),
        _workload("delta", shapes.QWEN3_5, 8, autocast=False),
    )
}
