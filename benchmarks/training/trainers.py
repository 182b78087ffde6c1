"""Jobs under the trainers that people use, with their defaults.

To add one, write a function from a workload and a `Budget` to a Trainer, and name it in the workload's `trainer`.
A function whose name starts with `trl_` is run only where TRL is installed.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    WhisperConfig,
)

from benchmarks.harness import device
from benchmarks.training.batches import IGNORED, PAD_TOKEN, Batch, document_lengths, draw_documents, padded
from benchmarks.training.models import lora_config, make_config, with_its_attention
from benchmarks.training.sharded_loop import ShardedLoop
from benchmarks.training.step import seeded_model
from benchmarks.training.workloads import Lengths, Workload

END_TOKEN = 1
WORDS = 90  # Texts use only this many token ids, which even a tiny vocabulary has.
# A peer is timed on other steps of GRPO than ours is. This seed gives both a prompt of the greatest length, so their
# peaks are comparable, and prompts of a similar mean length.
GRPO_SEED = 14


@dataclass(frozen=True)
class Budget:
    """What the benchmark gives a trainer."""

    folder: str
    steps: int
    logging_steps: int


def arguments(workload: Workload, budget: Budget) -> dict[str, Any]:
    return {
        "output_dir": budget.folder,
        "max_steps": budget.steps,
        "logging_steps": budget.logging_steps,
        "per_device_train_batch_size": workload.batch,
        "gradient_checkpointing": workload.checkpointing,
        "bf16": workload.autocast,
        "neftune_noise_alpha": workload.neftune_alpha,
        "use_liger_kernel": workload.uses_liger,
        "learning_rate": 1e-5,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": not device.on_gpu(),
    }


def draw_rows(workload: Workload, budget: Budget, lengths: Lengths | None, seed: int = 0) -> Sequence[torch.Tensor]:
    """Enough rows of tokens for a new batch at every step."""
    assert lengths is not None
    sizes = list(itertools.islice(document_lengths(lengths, seed), budget.steps * workload.batch))
    return draw_documents(sizes, workload.shape.vocabulary, torch.Generator().manual_seed(seed))


def texts_of(rows: Sequence[torch.Tensor]) -> list[str]:
    """Each token becomes a word, which `tokenizer` turns into one token again."""
    return ["".join(f"w{token % WORDS} " for token in row.tolist()) for row in rows]


def tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {"<pad>": PAD_TOKEN, "<end>": END_TOKEN} | {f"w{word}": 2 + word for word in range(WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def lora_model(workload: Workload) -> Any:
    """The adapters start as PEFT initialises them. The trainer turns checkpointing on."""
    from peft import get_peft_model, prepare_model_for_kbit_training

    model = seeded_model(replace(workload, lora_rank=0, checkpointing=False))
    if workload.quantised:
        model = prepare_model_for_kbit_training(model)
    return get_peft_model(model, lora_config(workload, task_type="CAUSAL_LM"))


def from_config(auto_class: Any, config: Any, workload: Workload) -> Any:
    with torch.device(device.name()), with_its_attention(workload):
        return auto_class.from_config(config, dtype=getattr(torch, workload.dtype))


def under_trl(
    name: str,
    workload: Workload,
    budget: Budget,
    columns: dict[str, list[Any]],
    settings: dict[str, Any] | None = None,
    **more: Any,
) -> Trainer:
    """`name` starts the names of TRL's classes, such as SFT. `settings` go to its config, and `more` to its trainer."""
    import datasets
    import trl

    datasets.disable_progress_bars()
    return getattr(trl, f"{name}Trainer")(
        lora_model(workload),
        args=getattr(trl, f"{name}Config")(**arguments(workload, budget), **settings or {}),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        **more,
    )


def under_plain_trainer(
    model: Any, workload: Workload, budget: Budget, rows: Sequence[Any], collate: Callable[[list[Any]], Batch]
) -> Trainer:
    return Trainer(model, TrainingArguments(**arguments(workload, budget), remove_unused_columns=False), collate, rows)


def trl_sft(workload: Workload, budget: Budget) -> Trainer:
    rows = draw_rows(workload, budget, workload.documents)
    # TRL cannot truncate padding-free batches. No row is longer than its default limit anyway.
    settings = {"padding_free": True, "max_length": None} if workload.padding_free else {}
    return under_trl("SFT", workload, budget, {"input_ids": [row.tolist() for row in rows]}, settings)


def trl_dpo(workload: Workload, budget: Budget) -> Trainer:
    lengths = {"prompt": workload.documents, "chosen": workload.answers, "rejected": workload.answers}
    columns = {name: texts_of(draw_rows(workload, budget, lengths[name], seed)) for seed, name in enumerate(lengths)}
    return under_trl("DPO", workload, budget, columns)


def toy_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It varies within a group, so the advantages are not zero."""
    return [float(sum(row) % 7) for row in completion_ids]


def trl_grpo(workload: Workload, budget: Budget) -> Trainer:
    """A batch is one prompt's completions. With random weights they all but never stop early."""
    assert workload.answers is not None
    prompts = texts_of(draw_rows(workload, budget, workload.documents, GRPO_SEED)[: budget.steps])
    settings = {
        "num_generations": workload.batch,
        "max_completion_length": workload.answers.longest,
        "shuffle_dataset": False,
    }
    return under_trl("GRPO", workload, budget, {"prompt": prompts}, settings, reward_funcs=toy_reward)


def whisper(workload: Workload, budget: Budget) -> Trainer:
    """Whisper pads all audio to 30 seconds, so only the transcripts differ between batches."""
    shape = workload.shape
    stack = {"layers": shape.layers, "attention_heads": shape.heads, "ffn_dim": shape.mlp}
    config = WhisperConfig(
        d_model=shape.hidden,
        vocab_size=shape.vocabulary,
        pad_token_id=PAD_TOKEN,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "decoder_start_token_id"), END_TOKEN),
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()},
        **shape.settings,
    )
    torch.manual_seed(0)
    audio = torch.randn(workload.batch, config.num_mel_bins, 2 * config.max_source_positions)
    model = from_config(AutoModelForSpeechSeq2Seq, config, workload)

    def collate(transcripts: list[torch.Tensor]) -> Batch:
        return {"input_features": audio, "labels": pad_sequence(transcripts, True, IGNORED)}

    return under_plain_trainer(model, workload, budget, draw_rows(workload, budget, workload.documents), collate)


def t5(workload: Workload, budget: Budget) -> Trainer:
    """Summarisation, with T5's own dropout. The documents go to the encoder, and the answers are the labels."""
    shape = workload.shape
    sizes = {"d_model": shape.hidden, "d_ff": shape.mlp, "d_kv": shape.head_size, "vocab_size": shape.vocabulary}
    config = AutoConfig.for_model(
        "t5",
        num_layers=shape.layers,
        num_heads=shape.heads,
        decoder_start_token_id=PAD_TOKEN,
        **sizes,
        **shape.settings,
    )
    torch.manual_seed(0)
    model = from_config(AutoModelForSeq2SeqLM, config, workload)

    def collate(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Batch:
        documents, summaries = zip(*pairs, strict=True)
        return padded(documents, 0) | {"labels": pad_sequence(list(summaries), True, IGNORED)}

    columns = [draw_rows(workload, budget, x, seed) for seed, x in enumerate((workload.documents, workload.answers))]
    return under_plain_trainer(model, workload, budget, list(zip(*columns, strict=True)), collate)


def vlm(workload: Workload, budget: Budget) -> Trainer:
    """Each row has one image and then its text. LoRA is on the text decoder alone."""
    from peft import get_peft_model

    shape, settings = workload.shape, workload.shape.settings
    image, video, start, end = range(shape.vocabulary - 4, shape.vocabulary)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True}
    text = {"rope_parameters": rope | {"mrope_section": settings["mrope_section"]}, "use_cache": True}
    config = AutoConfig.for_model(
        shape.model_type,
        text_config=make_config(replace(shape, model_type="qwen3_vl_text", settings=text), workload.length).to_dict(),
        vision_config=settings["vision_config"] | {"out_hidden_size": shape.hidden},
        attn_implementation=settings.get("attn_implementation"),
        image_token_id=image, video_token_id=video, vision_start_token_id=start, vision_end_token_id=end,
    )  # fmt: skip
    torch.manual_seed(0)
    adapters = lora_config(workload, task_type="CAUSAL_LM")
    adapters.target_modules = {f"{name}_proj" for name in "q k v o gate up down".split()}
    model = get_peft_model(from_config(AutoModelForImageTextToText, config, workload), adapters)

    vision, (least, most), generator = config.vision_config, settings["image_sides"], torch.Generator().manual_seed(0)
    merged, width = vision.spatial_merge_size, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    pixels = torch.randn(workload.batch * (most * merged) ** 2, width, generator=generator).to(model.dtype)
    rows = []
    for words in draw_rows(workload, budget, workload.documents):
        high, wide = torch.randint(least, most + 1, (2,), generator=generator).tolist()
        tokens = torch.cat([torch.tensor([END_TOKEN, start, *[image] * (high * wide), end]), words % image])
        rows.append(((1, merged * high, merged * wide), tokens))

    def collate(chosen: list[tuple[tuple[int, ...], torch.Tensor]]) -> Batch:
        grids, batch = torch.tensor([grid for grid, _ in chosen]), padded([tokens for _, tokens in chosen], 0)
        return batch | {
            "labels": batch["labels"].masked_fill(batch["input_ids"] >= image, IGNORED),
            "mm_token_type_ids": (batch["input_ids"] == image).int(),
            "pixel_values": pixels[: int(grids.prod(1).sum())],
            "image_grid_thw": grids,
        }

    return under_plain_trainer(model, workload, budget, rows, collate)


def fsdp(workload: Workload, budget: Budget) -> ShardedLoop:
    rows = draw_rows(workload, budget, workload.documents)
    return ShardedLoop(seeded_model(workload), rows, workload, budget.logging_steps)
