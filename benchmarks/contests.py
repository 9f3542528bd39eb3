"""What Topwork is given, and what its peer is."""

from typing import NamedTuple

TEXT, IMAGES = "text_trainer", "image_trainer"
FULL = "fit --method full --refit false"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2, E5 = "--epochs 3 --lr 1e-4", "--model intfloat/e5-small-v2"


class Contest(NamedTuple):
    data: str
    ours: str
    peer: str
    theirs: str = ""
    backbone: str | None = None
    """Given to both sides. One of `generated.BACKBONES` gets random weights."""
    rows: int | None = None
    """The size of a random sample of the training rows."""


def text(data: str, epochs: int, theirs: str = "", backbone: str = MINILM) -> Contest:
    return Contest(data, f"{FULL} --epochs {epochs}", TEXT, f"--epochs {epochs} {theirs}", backbone)


def images(data: str, backbone: str, theirs: str = "") -> Contest:
    return Contest(data, f"{FULL} --epochs 5 --augment --image-size 224", IMAGES, theirs, backbone)


ON_REAL_DATA = {
    "banking77": Contest("banking77", "compare", TEXT, "--epochs 5"),
    "banking77-full": text("banking77", 5),
    "banking77-distilbert": text("banking77", 3, "--lr 1e-4", "distilbert/distilbert-base-uncased"),
    # Only the speed of the stock settings is wanted, so that run is short.
    "banking77-stock": text("banking77", 5)._replace(theirs="--stock --epochs 0.15"),
    "banking77-3000": Contest("banking77", "compare", TEXT, "--epochs 5", rows=3_000),
    "sst2": Contest("sst2", "compare", TEXT, f"{SST2} {E5}"),
    "sst2-minilm": Contest("sst2", "compare", TEXT, SST2),
    "sst2-3000": Contest("sst2", "compare", TEXT, f"{SST2} {E5}", rows=3_000),
    "sst2-3000-minilm": Contest("sst2", "compare", TEXT, SST2, rows=3_000),
    "sst2-full": text("sst2", 3, "--lr 1e-4"),
    "bbc_news-full": text("bbc_news", 3, "--lr 1e-4"),
    "trashnet": Contest("trashnet", "compare", IMAGES),
    "trashnet-svm": Contest("trashnet", "fit --method svm", IMAGES),
    "trashnet-full": images("trashnet", "resnet18.a1_in1k"),
}

# These need no network, and their accuracy means nothing.
ON_GENERATED_DATA = {
    "minilm": text("texts", 3, backbone="minilm"),
    "bert-base": text("texts", 3, "--lr 5e-5", "bert"),
    "resnet-50": images("photos", "resnet50"),
    "vit-b": images("photos", "vit_base_patch16_224", "--lr 5e-5"),
}
