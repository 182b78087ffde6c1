"""The models and batches that steps are measured on."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    model_type: str
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = True
    experts: int = 0
    experts_per_token: int = 0


@dataclass(frozen=True)
class Target:
    peer: str
    speed_up: float
    working_memory: float | None = None  # at most this share of the peer's


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    batch: int
    length: int
    task: str = "train"  # train, dpo or decode
    dtype: str = "bfloat16"
    autocast: bool = False
    prompt_share: float = 0.0  # the leading part of each sequence that has no labels
    lora_rank: int = 0
    quantised: bool = False
    small: bool = False  # bound by the host, so stock code may rightly run, and timing needs more steps
    target: Target | None = None

    @property
    def size(self) -> str:
        return f"{self.batch}x{self.length}"

    @property
    def compiles(self) -> bool:
        """Whether torch.compile is a peer here: the others have no target against it, and compiling takes minutes."""
        return not (self.small or self.quantised)

    def tiny(self) -> "Workload":
        shape = replace(self.shape, hidden=64, mlp=64, layers=1, heads=2, kv_heads=1, head_size=32, vocabulary=97)
        if shape.experts:
            shape = replace(shape, experts=4, experts_per_token=2)
        return replace(self, shape=shape, batch=min(self.batch, 2), length=6)


LLAMA_1B = Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256)
LLAMA_8B = Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, tied=False)
QWEN3 = Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936)
GEMMA2 = Shape("gemma2", 2304, 9216, 26, 8, 4, 256, 256000)
QWEN3_MOE = Shape("qwen3_moe", 2048, 768, 4, 32, 4, 128, 151936, tied=False, experts=128, experts_per_token=8)
# No launch rule was tuned on this one.
ODD = Shape("qwen2", 1536, 8960, 14, 12, 2, 128, 50257)
NO_SLOWER = Target("eager", 0.98)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("llama-1b", LLAMA_1B, 4, 2048, target=Target("liger", 1.15, 0.80)),
        Workload(
            "llama-1b-sft",
            LLAMA_1B,
            4,
            2048,
            dtype="float32",
            autocast=True,
            prompt_share=0.5,
            target=Target("liger", 1.45, 0.95),
        ),
        Workload("qwen3-0.6b", QWEN3, 4, 2048, target=Target("liger", 1.75, 0.95)),
        Workload("gemma2-2b", GEMMA2, 2, 2048, target=Target("liger", 1.90, 0.95)),
        Workload("llama-8b-lora", LLAMA_8B, 2, 2048, autocast=True, lora_rank=16, target=Target("liger", 1.40, 0.75)),
        Workload("qwen3-moe", QWEN3_MOE, 4, 2048, target=Target("eager", 1.50, 0.50)),
        Workload("llama-1b-dpo", LLAMA_1B, 4, 2048, task="dpo", prompt_share=0.5, target=Target("eager", 1.25, 0.50)),
        Workload("llama-8b-qlora", LLAMA_8B, 2, 2048, autocast=True, lora_rank=16, quantised=True),
        Workload("qwen2-odd", ODD, 5, 1531),
        Workload("llama-1b-short", LLAMA_1B, 1, 128, small=True, target=NO_SLOWER),
        Workload("llama-1b-decode", LLAMA_1B, 1, 512, task="decode", small=True, target=NO_SLOWER),
    )
}
