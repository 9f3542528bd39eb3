"""Made-up rows and random weights, for timing on a machine with no network."""

from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pandas as pd
from PIL import Image

VOCABULARY = 30_522
SLIM = {"hidden_size": 384, "num_hidden_layers": 2, "num_attention_heads": 6}
"""As wide as the default backbones, so with caches as large, but with far less arithmetic."""
TINY = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_SHAPES = {
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "bert": {},
    "slim-minilm": SLIM | {"intermediate_size": 384},
    "tiny-text": TINY | {"intermediate_size": 64},
}
BACKBONES = (*TEXT_SHAPES, "slim-dinov2", "resnet50", "vit_base_patch16_224")
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [f"w{number}" for number in range(VOCABULARY - len(SPECIAL))]


def write_texts(folder: Path, training_rows: int) -> Path:
    """About 14 tokens to a text, with a long tail, as in customers' messages."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for part, rows in ("train", training_rows), ("test", training_rows // 10):
        labels = rng.integers(50, size=rows)
        lengths = rng.lognormal(2.3, 0.55, rows).clip(2, 90).astype(int)
        texts = [
            " ".join(WORDS[word % len(WORDS)] for word in [label, *50 + rng.zipf(1.3, length)])
            for label, length in zip(labels, lengths, strict=True)
        ]
        table = pd.DataFrame({"text": texts, "label": [f"class {label}" for label in labels]})
        table.to_csv(folder / f"{part}.csv", index=False)
    return folder


def write_many_classes(path: Path, classes: int) -> Path:
    """Two to five short texts a class. Each has two of its class's four words, and three others."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list(ascii_lowercase), 4)) for _ in range(classes)])
    own = rng.integers(classes, size=(classes, 4))
    labels = rng.permutation(np.repeat(np.arange(classes), rng.integers(2, 6, classes)))
    chosen = np.hstack(
        [rng.permuted(own[labels], axis=1)[:, :2], rng.zipf(1.2, (len(labels), 3)) % classes]
    )
    texts = [" ".join(row) for row in words[rng.permuted(chosen, axis=1)]]
    table = pd.DataFrame({"text": texts, "label": [f"c{label}" for label in labels]})
    table.to_csv(path, index=False)
    return path


def write_wide_table(
    path: Path, rows: int, columns: int, categorical: int = 0, is_quantity: bool = False
) -> Path:
    """The label follows from the last five columns. The first ones may be categorical."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(rows, columns)).round(3)
    cells = {f"x{column}": values[:, column] for column in range(columns)}
    cells |= {f"x{column}": rng.choice(WORDS[:5], rows) for column in range(categorical)}
    signal = values[:, -5:].sum(axis=1).round(3)
    labels = signal if is_quantity else np.where(signal > 0, "yes", "no")
    pd.DataFrame(cells | {"label": labels}).to_csv(path, index=False)
    return path


def write_photos(folder: Path, training_rows: int, size: tuple[int, int] = (500, 375)) -> Path:
    rng = np.random.default_rng(0)
    for part, count in ("train", training_rows), ("test", training_rows // 10):
        for number in range(count):
            coarse = rng.integers(0, 160, (24, 32, 3), np.uint8)
            coarse[..., number % 3] += 60
            path = folder / part / f"class {number % 3}" / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(coarse).resize(size).save(path, quality=90)
    return folder


def write_backbone(name: str, folder: Path) -> None:
    if name in TEXT_SHAPES:
        from transformers import BertConfig, BertModel, BertTokenizer

        vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
        BertTokenizer(vocab=vocabulary).save_pretrained(folder)
        BertModel(BertConfig(**TEXT_SHAPES[name])).save_pretrained(folder)
    elif name in ("slim-dinov2", "tiny-images"):
        from transformers import Dinov2Config, Dinov2Model

        shape = SLIM if name == "slim-dinov2" else TINY
        Dinov2Model(Dinov2Config(**shape, mlp_ratio=1, patch_size=14)).save_pretrained(folder)
    else:
        import timm

        timm.models.save_for_hf(timm.create_model(name), str(folder), safe_serialization=True)
