"""What is compared with what, and the speed-up that is aimed for."""

from dataclasses import dataclass
from typing import Literal

TRAINER, TIMM = "trainer_text.py", "timm_images.py"
FULL = "fit --method full"
DISTILBERT = "distilbert/distilbert-base-uncased"


@dataclass(frozen=True)
class Contest:
    data: str
    ours: str
    script: str
    theirs: str
    measure: Literal["whole process", "rows a second"]
    goal: float
    backbone: str | None = None
    """Given to both sides. One of `generated.BACKBONES` gets random weights."""
    hides_bf16: bool = False


def whole(data: str, ours: str, script: str, theirs: str, goal: float) -> Contest:
    """Topwork with its defaults, from the start of the process to its end."""
    return Contest(data, ours, script, theirs, "whole process", goal)


def text(data: str, epochs: int, theirs: str, goal: float, backbone: str | None = None) -> Contest:
    both = f"--epochs {epochs}"
    ours, theirs = f"{FULL} {both}", f"{both} {theirs}"
    return Contest(data, ours, TRAINER, theirs, "rows a second", goal, backbone)


def images(data: str, theirs: str, goal: float, backbone: str) -> Contest:
    ours = f"{FULL} --epochs 5 --augment --image-size 224"
    return Contest(data, ours, TIMM, theirs, "rows a second", goal, backbone)


ON_REAL_DATA = {
    "banking77": whole("banking77", "compare", TRAINER, "--epochs 5", 2),
    "banking77-full": text("banking77", 5, "", 2),
    "banking77-distilbert": text("banking77", 3, "--lr 1e-4", 1.5, DISTILBERT),
    # Only the stock recipe's speed is wanted, so its run is short.
    "banking77-avx2": Contest(
        "banking77",
        f"{FULL} --epochs 2",
        TRAINER,
        "--recipe stock --epochs 0.5",
        "rows a second",
        goal=2,
        hides_bf16=True,
    ),
    "sst2": whole("sst2", FULL, TRAINER, "--epochs 3 --lr 1e-4", 2),
    "sst2-full": text("sst2", 3, "--lr 1e-4", 2),
    "bbc_news-full": text("bbc_news", 3, "--lr 1e-4", 1.5),
    "trashnet": whole("trashnet", "compare", TIMM, "", 1),
    "trashnet-svm": whole("trashnet", "fit --method svm", TIMM, "", 5),
    "trashnet-full": images("trashnet", "", 1.3, "resnet18.a1_in1k"),
}

# These need no network, and their accuracy means nothing.
ON_GENERATED_DATA = {
    "minilm": text("texts", 3, "", 3, "minilm"),
    "bert-base": text("texts", 3, "--lr 5e-5", 2, "bert"),
    "resnet-50": images("photos", "", 2, "resnet50"),
    "vit-b": images("photos", "--lr 5e-5", 2, "vit_base_patch16_224"),
}
