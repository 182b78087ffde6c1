"""Real text that needs no download, and a byte-pair encoding trained on it."""

import sysconfig
from pathlib import Path

import numpy as np

SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def python_text(limit: int) -> str:
    """Python's language reference, then its standard library's source, up to `limit` characters."""
    from pydoc_data.topics import topics

    library = Path(sysconfig.get_path("stdlib"))
    folders = [path for path in sorted(library.iterdir()) if path.is_dir() and path.name not in SKIPPED_FOLDERS]
    parts = list(dict.fromkeys(topics.values()))
    size = sum(map(len, parts))
    for path in (path for folder in (library, *folders) for path in sorted(folder.glob("*.py"))):
        if size >= limit:
            break
        parts.append(path.read_text(encoding="utf-8", errors="replace"))
        size += len(parts[-1])
    return "\n".join(parts)[:limit]


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def tokenise(text: str, vocabulary: int, length: int) -> np.ndarray:
    """The text as rows of `length` tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    pieces = [text[start : start + 2**14] for start in range(0, len(text), 2**14)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=vocabulary, show_progress=False))
    tokens = np.array([token for piece in tokenizer.encode_batch(pieces) for token in piece.ids], dtype=np.int64)
    return tokens[: len(tokens) // length * length].reshape(-1, length)
