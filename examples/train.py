"""An ordinary training script. It knows nothing of liger-autopatch: run it with and without LIGER_KERNELS=all.

    python examples/train.py
    python examples/train.py --model HuggingFaceTB/SmolLM2-135M --text notes.txt

With no model it trains a new Llama on bytes: 1B parameters on a GPU, a tiny one on the CPU. With no text it uses
Python's built-in language reference. So by default it downloads nothing. It saves nothing either.
Each batch holds passages of mixed length, padded to the longest, and the layers are checkpointed.
"""

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="Hub id or folder of a causal language model")
    parser.add_argument("--text", type=Path, help="text file to train on")
    parser.add_argument("--encoding", default="utf-8-sig", help="the file's encoding (default: UTF-8)")
    parser.add_argument("--steps", type=positive, help="default: 60 on a GPU, 10 on the CPU")
    parser.add_argument("--batch-size", type=positive, help="default: what suits the device")
    parser.add_argument("--sequence-length", type=positive, help="the longest row; default: what suits the device")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    arguments = parser.parse_args()
    if arguments.sequence_length == 1:
        parser.error("--sequence-length must be at least 2: one token to read and one to predict")
    return arguments


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding).strip()
    except (OSError, LookupError) as error:
        sys.exit(f"cannot read {path}: {error}")
    except UnicodeError as error:
        sys.exit(f"cannot read {path}: {error}. Name its encoding, as in --encoding cp1252 or --encoding utf-16")
    if "\0" in text:
        sys.exit(f"{path} holds NUL bytes; if it is text, name its encoding, as in --encoding utf-16-le")
    if not text:
        sys.exit(f"{path} holds no text")
    return text


def new_llama(gpu_gib: float, dtype):
    from transformers import AutoModelForCausalLM, LlamaConfig

    hidden, layers, heads, vocabulary = (2048, 16 if gpu_gib >= 15 else 4, 32, 128256) if gpu_gib else (64, 2, 4, 256)
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def load_pretrained(name: str, text: str, dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model, AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name!r} as a causal language model: {error}")


def default_batch_shape(gpu_gib: float) -> tuple[int, int]:
    """Rows, and the most tokens in one. The 1B Llama needs about 10 GiB, and 4 more for each row of 2048 tokens."""
    if not gpu_gib:
        return 4, 32
    return (min(8, int(gpu_gib - 10) // 4), 2048) if gpu_gib >= 18 else (2, 512)


def padded_batch(tokens, rows: int, longest: int) -> dict:
    """Passages from anywhere in the text. As with real documents, most are short and a few are long."""
    import torch

    lengths = (longest / 5 * torch.randn(rows).mul(0.8).exp()).long().clamp(2, longest)
    starts = (torch.rand(rows) * (len(tokens) - lengths + 1)).long()
    passages = [tokens[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    labels = torch.nn.utils.rnn.pad_sequence(passages, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def main() -> None:
    arguments = parse_arguments()
    text = read_text(arguments.text, arguments.encoding) if arguments.text else "\n".join(topics.values())

    import torch  # Only now, so that a mistake in the arguments is answered at once.

    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    gpu_gib = torch.cuda.get_device_properties(device).total_memory / 2**30 if on_gpu else 0
    dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    if arguments.model:
        model, token_list = load_pretrained(arguments.model, text, dtype)
    else:
        with device:
            model, token_list = new_llama(gpu_gib, dtype), list(text.encode())
    model.to(device).train()
    if model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})

    tokens = torch.tensor(token_list)
    if len(tokens) < 2:
        sys.exit(f"{arguments.text} is one token long; training needs at least two")
    rows, length = default_batch_shape(gpu_gib)
    rows = arguments.batch_size or rows
    longest = getattr(model.config, "max_position_embeddings", None) or len(tokens)
    length = min(arguments.sequence_length or length, longest, len(tokens))
    steps = arguments.steps or (60 if on_gpu else 10)
    print(
        f"{type(model).__name__}, {model.num_parameters() / 1e6:,.1f}M parameters, {dtype} on {device}; "
        f"{len(tokens):,} tokens of text, in batches of {rows} x at most {length}",
        flush=True,
    )

    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate, fused=on_gpu)
    for step in range(1, steps + 1):
        started = time.perf_counter()
        batch = {name: value.to(device) for name, value in padded_batch(tokens, rows, length).items()}
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()  # Waits for the GPU, so it comes before the clock is read.
        milliseconds = (time.perf_counter() - started) * 1e3
        print(f"step {step}/{steps}  loss {value:.4f}  {milliseconds:.0f} ms", flush=True)
    if on_gpu:
        print(f"peak GPU memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
