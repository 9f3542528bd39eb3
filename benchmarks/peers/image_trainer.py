"""Fine-tune an image classifier with timm and a DataLoader. The last line printed is JSON."""

import argparse
import json
import os
import random
import time
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

BATCH_SIZE, WARM_UP_SHARE = 32, 0.1
AUGMENTATION = {"is_training": True, "scale": (0.5, 1.0), "color_jitter": 0}


def train_and_test(options: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(options.seed)
    random.seed(options.seed)  # timm draws its crops from this.
    device, is_half = options.device, options.precision == "bf16"
    placement = {"device": device, "memory_format": torch.channels_last}
    # On a CPU, loading processes would only take cores from the network.
    feeding = {"num_workers": os.cpu_count(), "persistent_workers": True, "pin_memory": True}
    loading = {"batch_size": BATCH_SIZE} | (feeding if device == "cuda" else {})
    train, test = (ImageFolder(options.data / part) for part in ("train", "test"))
    network = timm.create_model(options.model, True, num_classes=len(train.classes)).to(**placement)
    expected = timm.data.resolve_model_data_config(network)
    train.transform = timm.data.create_transform(**expected, **AUGMENTATION)
    test.transform = timm.data.create_transform(**expected)

    @torch.autocast(device, dtype=torch.bfloat16, enabled=is_half)
    def forward(images: torch.Tensor) -> torch.Tensor:
        return network(images.to(**placement, non_blocking=True)).float()

    start = time.perf_counter()
    loader = DataLoader(train, shuffle=True, drop_last=True, **loading)
    adamw = torch.optim.AdamW(network.parameters(), lr=options.lr, fused=True)
    one_cycle = torch.optim.lr_scheduler.OneCycleLR(
        adamw, options.lr, options.epochs * len(loader), pct_start=WARM_UP_SHARE
    )
    for images, targets in (batch for _ in range(options.epochs) for batch in loader):
        adamw.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(images), targets.to(device))
        loss.backward()
        adamw.step()
        one_cycle.step()
    loss.item()  # Waits for a GPU to finish.
    halfway = time.perf_counter()
    network.eval()
    with torch.inference_mode():
        answers = torch.cat([forward(each).argmax(-1) for each, _ in DataLoader(test, **loading)])
    return {
        "accuracy": (answers.cpu() == torch.tensor(test.targets)).double().mean().item(),
        "training_speed": options.epochs * len(train) / (halfway - start),
        "scoring_speed": len(test) / (time.perf_counter() - halfway),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/CLASS/ and test/CLASS/")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    print(json.dumps(train_and_test(parser.parse_args())))
