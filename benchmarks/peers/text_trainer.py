"""Fine-tune a text classifier with transformers.Trainer. The last line printed is JSON."""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

import transformers

BATCH_SIZE, SCORING_BATCH_SIZE, MAX_TOKENS = 32, 64, 256
WARM_UP_SHARE = 0.1


def read(path: Path) -> tuple[list[str], list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["label"] for row in rows]


def settings(options: argparse.Namespace, folder: str) -> transformers.TrainingArguments:
    tunings = {
        "bf16": options.precision == "bf16",
        "train_sampling_strategy": "group_by_length",
        "warmup_steps": WARM_UP_SHARE,
    }
    return transformers.TrainingArguments(
        **({} if options.stock else tunings),
        output_dir=folder,
        seed=options.seed,
        use_cpu=options.device == "cpu",
        learning_rate=options.lr,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=SCORING_BATCH_SIZE,
        disable_tqdm=True,
        report_to="none",
        save_strategy="no",
    )


def train_and_test(options: argparse.Namespace, folder: str) -> dict[str, float]:
    transformers.set_seed(options.seed)
    texts, labels = read(options.data / "train.csv")
    numbers = {label: number for number, label in enumerate(sorted(set(labels)))}
    # The backward pass of fused attention is very slow in bf16 on a CPU.
    attention = None if options.stock or options.device == "cuda" else "eager"
    network = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, attn_implementation=attention, num_labels=len(numbers)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def examples(texts: list[str], labels: list[str]) -> list[dict]:
        tokens = tokenizer(texts, max_length=MAX_TOKENS, truncation=True).input_ids
        return [{"input_ids": t, "labels": numbers[n]} for t, n in zip(tokens, labels, strict=True)]

    start = time.perf_counter()
    rows, arguments = examples(texts, labels), settings(options, folder)
    trainer = transformers.Trainer(
        network, arguments, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train()
    speed = options.epochs * len(rows) / (time.perf_counter() - start)
    test = examples(*read(options.data / "test.csv"))
    if not options.stock:
        test = sorted(test, key=lambda example: len(example["input_ids"]))  # Less padding.
    logits, expected, _ = trainer.predict(test)
    return {"accuracy": float((logits.argmax(-1) == expected).mean()), "training_speed": speed}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train.csv and test.csv, of text and label")
    parser.add_argument("--stock", action="store_true", help="the library's defaults, in fp32")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--epochs", type=float, default=5)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(train_and_test(parser.parse_args(), scratch)))
