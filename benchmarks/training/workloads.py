"""The models and batches that steps are measured on."""

from dataclasses import dataclass, field, replace
from typing import Any

DENSE_PEERS = ("eager", "compile", "liger")
PEERS = (*DENSE_PEERS, "expert")
FLASH = {"attn_implementation": "flash_attention_2"}
# What a tiny shape has in place of each of a model's own sizes.
TINY_SETTINGS = {
    "sliding_window": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "shared_intermediate_size": 64,
    "mamba_n_heads": 2,
    "mamba_d_state": 8,
    "mamba_chunk_size": 4,
    "max_source_positions": 8,
    "mrope_section": [6, 5, 5],
    "vision_config": {
        "hidden_size": 64,
        "intermediate_size": 64,
        "depth": 2,
        "num_heads": 2,
        "deepstack_visual_indexes": [0],
    },
    "image_sides": (1, 2),
}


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
    layer_types: tuple[str, ...] = ()  # repeated through the layers
    settings: dict[str, Any] = field(default_factory=dict)  # further fields of the model's configuration

    def shallow(self, layers: int = 1) -> "Shape":
        """One layer of each kind, and no fewer than `layers`."""
        kinds = tuple(dict.fromkeys(self.layer_types))
        return replace(self, layers=max(layers, len(kinds)), layer_types=kinds)

    def tiny(self) -> "Shape":
        shape = replace(self.shallow(), hidden=64, mlp=64, heads=2, kv_heads=1, head_size=32, vocabulary=97)
        if shape.experts:
            shape = replace(shape, experts=4, experts_per_token=2)
        return replace(shape, settings={name: TINY_SETTINGS.get(name, value) for name, value in self.settings.items()})


@dataclass(frozen=True)
class Lengths:
    """Log-normal document lengths, in tokens."""

    median: int
    longest: int
    shortest: int = 16
    sigma: float = 0.8


@dataclass(frozen=True)
class TrainerSteps:
    """How many steps a trainer takes in each phase, in order."""

    warm_up: int
    timed: int
    profiled: int = 0  # These repeat the batches of the last timed steps.

    @property
    def last_timed(self) -> int:
        return self.warm_up + self.timed


@dataclass(frozen=True)
class Target:
    peer: str
    speed_up: float
    working_memory: float | None = None  # at most this share of the peer's
    peak_gib: float | None = None
    peak_share: float | None = None  # Our peak is at most this multiple of the peer's.


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    batch: int
    length: int  # tokens per row; a padded batch is only as long as its longest document
    task: str = "train"  # A plain loop can do train, dpo or distill. It is also the results' mode.
    trainer: str = ""  # This names a function in trainers.py. Without one, the workload is a plain loop.
    dtype: str = "bfloat16"
    autocast: bool = False
    prompt_share: float = 0.0  # the leading part of each document that has no labels
    lora_rank: int = 0
    lora_dropout: float = 0.0
    adapts_experts: bool = False  # LoRA goes on the experts, and not on the linear layers.
    quantised: bool = False
    neftune_alpha: float | None = None
    checkpointing: bool = False
    keeps_outputs: bool = False  # the script holds more than the loss, so forward has to compute the padding
    documents: Lengths | None = None  # without these, every row is one document of the full length
    answers: Lengths | None = None  # Where a trainer takes answers apart, the documents are their prompts.
    packed: bool = False  # documents follow each other in a row, instead of each being padded to one
    teacher: Shape | None = None
    small: bool = False  # It is CPU-bound, so stock code may rightly run, and timing needs more steps.
    our_steps: TrainerSteps | None = None  # These replace the usual numbers of steps under a trainer.
    peer_steps: TrainerSteps | None = None  # A slow peer may take fewer.
    # These two are set only by `as_an_expert_runs_it`.
    uses_liger: bool = False
    padding_free: bool = False  # A batch's documents are joined into one row, instead of being padded.
    peers: tuple[str, ...] = DENSE_PEERS
    target: Target | None = None

    @property
    def size(self) -> str:
        return f"{self.batch}x{self.length}"

    @property
    def under_trainer(self) -> bool:
        return bool(self.trainer)

    def as_an_expert_runs_it(self) -> "Workload":
        """The same job with liger-kernel, flash attention and padding-free batches.

        TRL has no such batches for DPO and GRPO, and transformers has no collator that makes them with images.
        """
        shape = replace(self.shape, settings=self.shape.settings | FLASH)
        padding_free = self.documents is not None and self.trainer in ("", "trl_sft", "fsdp")
        return replace(self, shape=shape, uses_liger=True, padding_free=padding_free)

    def tiny(self) -> "Workload":
        return replace(
            self,
            shape=self.shape.tiny(),
            teacher=self.teacher and replace(self.teacher.tiny(), mlp=96),
            batch=min(self.batch, 2),
            length=12 if self.documents else 6,
            documents=self.documents and Lengths(median=5, longest=12, shortest=3),
            answers=self.answers and Lengths(median=3, longest=6, shortest=2),
        )


LLAMA_1B = Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256)
LLAMA_8B = Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, tied=False)
QWEN3 = Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936)
# SDPA would drop the soft-cap on its attention scores.
GEMMA2 = Shape("gemma2", 2304, 9216, 26, 8, 4, 256, 256000, settings={"attn_implementation": "eager"})
QWEN3_MOE = Shape("qwen3_moe", 2048, 768, 4, 32, 4, 128, 151936, tied=False, experts=128, experts_per_token=8)
# No launch rule was tuned on this one.
ODD = Shape("qwen2", 1536, 8960, 14, 12, 2, 128, 50257)
QWEN3_1_7B = replace(QWEN3, hidden=2048, mlp=6144)
GEMMA3 = Shape(
    "gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144,
    layer_types=("sliding_attention",) * 5 + ("full_attention",),
    settings={"sliding_window": 512},
)  # fmt: skip
GPT_OSS = Shape(
    "gpt_oss", 2880, 2880, 4, 64, 8, 64, 201088, tied=False, experts=32, experts_per_token=4,
    layer_types=("sliding_attention", "full_attention"),
    settings={"sliding_window": 128, "max_position_embeddings": 131072},
)  # fmt: skip
QWEN3_5 = Shape(
    "qwen3_5_text", 2048, 6144, 24, 8, 2, 256, 248320,
    layer_types=("linear_attention",) * 3 + ("full_attention",),
    settings={"linear_num_key_heads": 16, "linear_num_value_heads": 16},
)  # fmt: skip
GRANITE_HYBRID = Shape(
    "granitemoehybrid", 1536, 4096, 10, 12, 4, 128, 100352,
    layer_types=("mamba",) * 5 + ("attention",) + ("mamba",) * 4,
    settings={
        "num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 4096,
        "mamba_n_heads": 48, "mamba_d_state": 128, "mamba_chunk_size": 256,
    },
)  # fmt: skip
WHISPER_SMALL = Shape("whisper", 768, 3072, 12, 12, 12, 64, 51865, settings={"max_source_positions": 1500})
# An image is this many tokens high and wide, at least and at most.
QWEN3_VL = replace(QWEN3_1_7B, model_type="qwen3_vl", settings={
    "vision_config": {
        "hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16,
        "deepstack_visual_indexes": [5, 11, 17],
    },
    "mrope_section": [24, 20, 20], "image_sides": (8, 20),
})  # fmt: skip
FLAN_T5_BASE = Shape("t5", 768, 2048, 12, 12, 12, 64, 32128, settings={"feed_forward_proj": "gated-gelu"})

# torch.compile takes minutes, and is a peer only where there is a target against it.
UNCOMPILED = ("eager", "liger")
# The expert's set-up differs from liger's only where attention has a mask. It needs a model that liger-kernel supports.
MASKED = (*UNCOMPILED, "expert")
STOCK_ATTENTION = "ours:all,-attention,-unpad,-replay"

DENSE = {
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
        Workload("qwen3-0.6b", QWEN3, 4, 2048, target=Target("liger", 2.3, 0.95)),
        Workload("gemma2-2b", GEMMA2, 2, 2048, target=Target("liger", 1.90, 0.95)),
        Workload("llama-8b-lora", LLAMA_8B, 2, 2048, autocast=True, lora_rank=16, target=Target("liger", 1.45, 0.75)),
        Workload("qwen3-moe", QWEN3_MOE, 4, 2048, target=Target("eager", 1.50, 0.50)),
        Workload("llama-1b-dpo", LLAMA_1B, 4, 2048, task="dpo", prompt_share=0.5, target=Target("eager", 1.25, 0.50)),
        Workload(
            "llama-8b-qlora",
            LLAMA_8B,
            2,
            2048,
            autocast=True,
            lora_rank=16,
            quantised=True,
            peers=UNCOMPILED,
            target=Target("liger", 1.15),
        ),
        Workload("qwen2-odd", ODD, 5, 1531),
        Workload("llama-1b-short", LLAMA_1B, 1, 128, small=True, peers=UNCOMPILED, target=Target("eager", 3.0)),
    )
}


def _job(name: str, shape: Shape, batch: int, length: int, target: Target, **fields: Any) -> Workload:
    defaults = {"prompt_share": 0.4, "peers": MASKED if "documents" in fields else UNCOMPILED}
    return Workload(name, shape, batch, length, **defaults | fields, target=target)


def _trainer_job(name: str, shape: Shape, batch: int, length: int, target: Target, **fields: Any) -> Workload:
    """Autocast and checkpointing are TRL's defaults."""
    defaults = {"autocast": True, "checkpointing": True, "peers": ("eager", "expert")}
    return Workload(name, shape, batch, length, **defaults | fields, target=target)


PADDED = _job(
    "padded", QWEN3_1_7B, 16, 2048, Target("eager", 3.3, peak_gib=17.8),
    documents=Lengths(400, 2048), checkpointing=True,
)  # fmt: skip
PADDED_LORA = _job(
    "padded-lora", LLAMA_8B, 8, 2048, Target("liger", 2.4, peak_gib=23.5),
    documents=Lengths(400, 2048), checkpointing=True, lora_rank=16, autocast=True,
)  # fmt: skip
TRL_SFT = _trainer_job(
    "trl-sft", QWEN3_1_7B, 8, 1024, Target("eager", 5.0, peak_gib=6.1),
    trainer="trl_sft", task="sft", documents=Lengths(400, 1024), lora_rank=16,
)  # fmt: skip
# Jobs as people run them. A peak's limit is 1 GiB above what the job took with stock attention and its padding.
JOBS = {
    workload.name: workload
    for workload in (
        _job("checkpointed", LLAMA_1B, 4, 2048, Target("eager", 1.4, peak_gib=11.0), checkpointing=True),
        PADDED,
        replace(PADDED, name="padded-kept", keeps_outputs=True),
        PADDED_LORA,
        replace(PADDED_LORA, name="padded-lora-kept", keeps_outputs=True),
        _job(
            "small-lora", QWEN3_1_7B, 2, 1024, Target("eager", 13.0, peak_gib=4.8),
            documents=Lengths(250, 1024), checkpointing=True, lora_rank=16, autocast=True,
        ),
        _job(
            "barely-padded", LLAMA_1B, 4, 2048, Target(STOCK_ATTENTION, 1.0), documents=Lengths(2000, 2048, sigma=0.02)
        ),
        _job(
            "packed", LLAMA_1B, 1, 16384, Target("eager", 3.3, peak_gib=31.5), documents=Lengths(400, 4096), packed=True
        ),
        _job("window", GEMMA3, 1, 8192, Target("eager", 2.4, peak_gib=20.0), peers=MASKED),
        _job("sinks", GPT_OSS, 1, 4096, Target("eager", 2.4, 0.45)),
        _job("delta", QWEN3_5, 2, 2048, Target("eager", 7.0, 0.45)),
        _job("mamba", GRANITE_HYBRID, 1, 2048, Target("eager", 25.0, 0.2), checkpointing=True, peers=("eager",)),
        _job(
            "moe-lora", QWEN3_MOE, 4, 2048, Target("eager", 2.0, 0.5),
            lora_rank=16, adapts_experts=True, peers=("eager",),
        ),
        _job("distill", QWEN3, 2, 2048, Target("eager", 2.5, 0.45), task="distill", teacher=QWEN3_1_7B),
        TRL_SFT,
        replace(TRL_SFT, name="trl-neftune", neftune_alpha=5.0, target=Target("eager", 4.5)),
        # Ours should be within 5% of its time on trl-sft. Eager is another program here, so there is no ratio to meet.
        replace(
            TRL_SFT, name="trl-flash", target=None, peers=("eager",),
            shape=replace(QWEN3_1_7B, settings=FLASH),
        ),
        _trainer_job(
            "trl-qlora", QWEN3_1_7B, 8, 1024, Target("eager", 4.0),
            trainer="trl_sft", task="sft", documents=Lengths(400, 1024),
            lora_rank=16, lora_dropout=0.05, quantised=True,
        ),
        _trainer_job(
            "trl-dpo", QWEN3_1_7B, 4, 1024, Target("eager", 3.8),
            trainer="trl_dpo", task="dpo", documents=Lengths(400, 700), answers=Lengths(150, 320), lora_rank=16,
        ),
        # Without `use_cache`, which checkpoints set and our training shapes do not, each token would be a whole pass.
        _trainer_job(
            "trl-grpo", replace(QWEN3, settings={"use_cache": True}), 8, 796, Target("eager", 10.0, peak_share=1.3),
            trainer="trl_grpo", task="grpo", documents=Lengths(300, 700), answers=Lengths(96, 96), lora_rank=16,
            our_steps=TrainerSteps(22, 10, profiled=1), peer_steps=TrainerSteps(4, 2),
        ),
        _trainer_job(
            "whisper", WHISPER_SMALL, 16, 300, Target("eager", 3.0),
            trainer="whisper", documents=Lengths(40, 300), dtype="float32", peers=("eager",),
        ),
        _trainer_job(
            "vlm", QWEN3_VL, 8, 1427, Target("eager", 4.0), trainer="vlm", documents=Lengths(200, 1024), lora_rank=16
        ),
        _trainer_job(
            "t5", FLAN_T5_BASE, 16, 1024, Target("eager", 2.5),
            trainer="t5", documents=Lengths(300, 1024), answers=Lengths(60, 200), dtype="float32", checkpointing=False,
            peers=("eager",),
        ),
        _trainer_job(
            "fsdp", QWEN3_1_7B, 8, 1024, Target("eager", 2.5),
            trainer="fsdp", documents=Lengths(400, 1024), autocast=False
        ),
    )
}  # fmt: skip
WORKLOADS = DENSE | JOBS
