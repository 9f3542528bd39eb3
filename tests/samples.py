"""Small generated data sets, and small backbones: with random weights, or cut from real ones."""

import io
import os
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image, ImageDraw

from topwork.finetune.core import hub
from topwork.finetune.tasks import Targets

MINILM, DINOV2 = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
"""A test that is not about the default backbones names one, so that none has to be ranked."""

WORDS = {
    "garden": ["rose", "spade", "hedge", "seed", "lawn", "compost", "tulip", "weed", "soil"],
    "money": ["bank", "loan", "coin", "debt", "tax", "wage", "price", "invoice", "credit"],
    "travel": ["flight", "hotel", "ticket", "beach", "luggage", "ferry", "map", "visa", "tour"],
}
FILLERS = ["the", "my", "about", "today", "please", "again", "some", "with", "and", "new"]
COLOURS = {"blue": (40, 60, 200), "green": (40, 170, 60), "red": (200, 40, 40)}


def require(is_there, reason):
    """CI installs every program, so there a missing one is a failure."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def texts(each=30, seed=0, labels=tuple(WORDS)):
    """A table of distinct texts of varied length, whose words give the label away."""
    rng = random.Random(seed)
    rows = {}
    for label, words in zip(labels, WORDS.values(), strict=False):
        wanted = len(rows) + each
        while len(rows) < wanted:
            chosen = rng.sample(words, 3) + rng.choices(FILLERS, k=rng.randint(1, 12))
            rows[" ".join(rng.sample(chosen, len(chosen)))] = label
    shuffled = rng.sample(list(rows), len(rows))
    return pa.table({"text": shuffled, "label": [rows[text] for text in shuffled]})


def evenly(targets):
    return Targets(torch.as_tensor(targets), torch.ones(len(targets)))


def houses(count=400, seed=0):
    """Numbers, a category and a date, which between them set the price to within about 5."""
    rng = np.random.default_rng(seed)
    area, town = rng.uniform(30, 200, count).round(1), rng.integers(0, 3, count)
    day = rng.integers(0, 700, count)
    price = 50 + area + 60 * (town == 1) + day / 10 + rng.normal(0, 5, count)
    return pa.table(
        {
            "area": area,
            "town": np.array(["Ayr", "Bath", "Crewe"])[town],
            "sold": np.datetime64("2024-01-01") + day.astype("timedelta64[D]"),
            "price": price.round(2),
        }
    )


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def disc(colour, rng, side=24):
    image = Image.new("RGB", (side, side), (rng.randint(215, 255),) * 3)
    left, top, size = rng.randint(0, 6), rng.randint(0, 6), rng.randint(side // 2, side - 7)
    shade = tuple(value + rng.randint(-30, 30) for value in COLOURS[colour])
    ImageDraw.Draw(image).ellipse((left, top, left + size, top + size), fill=shade)
    return image


def pictures(each=20, seed=0):
    rng = random.Random(seed)
    labels = rng.sample([*COLOURS] * each, len(COLOURS) * each)
    return pa.table({"image": [encoded(disc(label, rng)) for label in labels], "label": labels})


def write_folders(root, table):
    for number, row in enumerate(table.to_pylist()):
        (root / row["label"]).mkdir(parents=True, exist_ok=True)
        (root / row["label"] / f"{number}.png").write_bytes(row["image"])
    return root


def noisy(table, share, seed=0):
    """The table with a share of its labels drawn again at random."""
    rng = np.random.default_rng(seed)
    labels = np.array(table["label"].to_pylist())
    labels = np.where(rng.random(len(labels)) < share, rng.permutation(labels), labels)
    return table.drop_columns("label").append_column("label", pa.array(labels))


def first_blocks(name, folder, count=3):
    """A pretrained transformer without its later blocks. Three leave one frozen below `top`."""
    from transformers import AutoConfig, AutoModel

    source = hub.fetch(name, weights=True)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
    config = AutoConfig.from_pretrained(source, num_hidden_layers=count)
    if hasattr(config, "out_indices"):
        config.out_indices = [count]
    AutoModel.from_pretrained(source, config=config).save_pretrained(folder)
    return str(folder)


def random_text_backbone(folder, kind="bert", **settings):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *FILLERS, *(w for s in WORDS.values() for w in s)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    size = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
    size["intermediate_size"] = 128
    tokens = {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = AutoConfig.for_model(kind, **size | tokens | settings)
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def random_vision_backbone(folder, kind="dinov2", **settings):
    from transformers import AutoConfig, AutoModel

    size = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = AutoConfig.for_model(kind, **settings or size | {"image_size": 64, "patch_size": 16})
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def random_timm_backbone(folder, name="resnet10t"):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name)
    timm.models.save_for_hf(model, str(folder), safe_serialization=True)
    return str(folder)
