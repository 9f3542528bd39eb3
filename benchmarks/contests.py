"""What is compared with what."""

from dataclasses import dataclass

TRAINER, TIMM = "trainer_text.py", "timm_images.py"
FULL = "fit --method full"
DISTILBERT = "distilbert/distilbert-base-uncased"


@dataclass(frozen=True)
class Contest:
    data: str
    ours: str
    script: str
    theirs: str
    backbone: str | None = None
    """Given to both sides. One of `generated.BACKBONES` gets random weights."""


# A contest that fixes the epochs on both sides is about rows a second. The others are about the
# whole process, with Topwork's defaults.
ON_REAL_DATA = {
    "banking77": Contest("banking77", "compare", TRAINER, ""),
    "banking77-full": Contest("banking77", f"{FULL} --epochs 5", TRAINER, ""),
    "banking77-distilbert": Contest(
        "banking77", f"{FULL} --epochs 3", TRAINER, "--epochs 3 --lr 1e-4", DISTILBERT
    ),
    "sst2": Contest("sst2", FULL, TRAINER, "--epochs 3 --lr 1e-4"),
    "sst2-full": Contest("sst2", f"{FULL} --epochs 3", TRAINER, "--epochs 3 --lr 1e-4"),
    "bbc_news-full": Contest("bbc_news", f"{FULL} --epochs 3", TRAINER, "--epochs 3 --lr 1e-4"),
    "trashnet": Contest("trashnet", "compare", TIMM, ""),
    "trashnet-svm": Contest("trashnet", "fit --method svm", TIMM, ""),
    "trashnet-full": Contest(
        "trashnet", f"{FULL} --epochs 5 --augment --image-size 224", TIMM, "", "resnet18.a1_in1k"
    ),
}

# These need no network, and their accuracy means nothing.
ON_GENERATED_DATA = {
    "minilm": Contest("texts", f"{FULL} --epochs 3", TRAINER, "--epochs 3", "minilm"),
    "bert-base": Contest("texts", f"{FULL} --epochs 3", TRAINER, "--epochs 3 --lr 5e-5", "bert"),
    "resnet-50": Contest("photos", f"{FULL} --epochs 5 --augment", TIMM, "", "resnet50"),
    "vit-b": Contest(
        "photos", f"{FULL} --epochs 5 --augment", TIMM, "--lr 5e-5", "vit_base_patch16_224"
    ),
}
