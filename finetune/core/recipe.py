"""Every training option, declared once. Flags, keywords and the saved JSON derive from here."""

import codecs
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from topwork.finetune.core.errors import InputError, listed, suggestion

Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
ScoringPrecision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
Kind = Literal["text", "image", "number", "category", "date"]
Decimal = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]


def _as_sequence(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | int) else value


def _as_assignments(value: object) -> object:
    """A table of options and their values, as they would be typed on the command line."""
    if isinstance(value, Mapping):
        return [f"{name}={_as_typed(values)}" for name, values in value.items()]
    return _as_sequence(value)


def _as_typed(value: object) -> object:
    """What a Python caller means, as it would be typed on the command line."""
    if isinstance(value, list | tuple):
        return ",".join("" if part is None else str(part) for part in value)
    return str(value) if isinstance(value, int | PurePath) else value


def _as_refit(value: object) -> object:
    meanings = {"all": "all", "true": True, "false": False, "none": None}
    if str(value).lower() not in meanings:
        raise ValueError('give it alone, or with "all" or "false"')
    return meanings[str(value).lower()]


def _split_at_commas(value: object) -> object:
    items = _as_sequence(value)
    if not isinstance(items, list | tuple):
        return items
    return [part.strip() for item in items for part in str(item).split(",") if part.strip()]


def bounds_in(text: str | None) -> tuple[float | None, float | None]:
    try:
        first, second = ("," if text is None else text).split(",")
        low, high = float(first.strip() or "-inf"), float(second.strip() or "inf")
    except ValueError:
        low = high = math.nan
    if not low < high:
        raise ValueError('give LOW,HIGH, such as "0,5" or "1,"')
    return (low if math.isfinite(low) else None), (high if math.isfinite(high) else None)


def _as_bounds(text: str | None) -> str | None:
    bounds_in(text)
    return text


def _as_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError('give a text encoding, such as "utf-8", "cp1251" or "shift_jis"') from None
    return codecs.lookup(name).name


def _as_kind(statement: str) -> str:
    name, _, kind = statement.rpartition("=")
    if not name or kind not in get_args(Kind):
        raise ValueError(f"give COLUMN= and one of {listed(get_args(Kind))}")
    return statement


def _as_pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return text


Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Floor = Annotated[float, Field(gt=0, le=1)]
Typed = Annotated[str | None, BeforeValidator(_as_typed)]
Strength = Annotated[float, Field(ge=0)]
Repeatable = Annotated[tuple[str, ...], BeforeValidator(_as_sequence)]
Statement = Annotated[str, AfterValidator(_as_kind)]
CommaSeparated = BeforeValidator(_split_at_commas)

Encoding = Annotated[str, AfterValidator(_as_encoding)]


class Recipe(BaseModel):
    """The options of a run. One that is left as None is worked out from the data."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # Keeps `topwork --help` quick.
    )

    label: Repeatable = ()
    """A column to predict; repeatable. Default: the one called "label", or an image's folder."""
    input: Repeatable = ()
    """A column to learn from; repeatable. Default: all but identifiers and copies of the label."""
    ignore: Repeatable = ()
    """A column never to learn from; repeatable."""
    kind: Annotated[tuple[Statement, ...], BeforeValidator(_as_sequence)] = ()
    """COLUMN=KIND reads a column as text, image, number, category or date; repeatable."""
    weight: str | None = None
    """A column that says how much each row counts, in training and in the scores."""
    encoding: Encoding | None = None
    """The text encoding of the files, such as cp1251. Default: UTF-8, UTF-16 or Windows-1252."""
    decimal: Decimal | None = None
    """The decimal mark, wherever 1,234 or 1.234 could be read either way. Default: by column."""
    date_order: DateOrder | None = None
    """Whether 01/02/2024 has the day or the month first. Default: by column."""

    task: Literal["classification", "multilabel", "probability", "regression"] | None = None
    """The kind of target. Default: inferred from the labels."""
    metric: str | None = None
    """The score that chooses k, the epoch and the best method. Default: by the kind of target."""
    positive: Typed = None
    """Of two classes, the one to find. Default: the one that means yes, or else the rarer."""
    min_recall: Floor | None = None
    """Set the threshold so as to find this share of the positive validation rows."""
    min_precision: Floor | None = None
    """Set the threshold so that this share of the validation rows called positive are so."""
    class_weight: Literal["balanced"] | None = None
    """Make every class count the same in training, however few rows it has."""
    loss: Literal["l2", "l1", "huber"] | None = None
    """For quantities. l1 and huber are swayed less by outliers. Default: l2."""
    bounds: Annotated[Typed, AfterValidator(_as_bounds)] = None
    """LOW,HIGH keeps predicted quantities in range. Either may be left out, as in "1,"."""

    group: str | None = None
    """Rows that share a value in this column stay on one side of the split."""
    group_pattern: Annotated[str, AfterValidator(_as_pattern)] | None = None
    """Images whose paths give the same match of this regular expression stay on one side."""
    time: str | None = None
    """Validate and test on the newest rows by this column. Default: a date, if the rows drift."""
    random_split: bool = False
    """Hold out rows at random even where dated rows drift, which are otherwise split by time."""
    validation_share: Share | None = None
    """The share of rows held out to choose by. Default: 0.1, up to 0.2 of a small set."""
    test_share: Share | None = None
    """The share of rows held out to score on. Default: 0.1, up to 0.2 of a small set."""

    methods: Annotated[tuple[str, ...], CommaSeparated] = ()
    """The methods to run, joined by commas. Default: all but rnn, lora, distil and scratch."""
    backbone: Typed = None
    """A transformers or timm model, or several to rank, joined by commas. Default: by the data."""
    image_backbone: Typed = None
    """The model for the images, where rows have text too."""
    tokenizer: str | None = None
    """A tiktoken encoding or model name for the baselines. Default: the backbone's tokenizer."""
    max_tokens: Annotated[int, Field(ge=4)] | None = None
    """The tokens of each text that the backbone reads. Default: 256."""
    windows: Count | None = None
    """Read a long text in up to this many windows of --max-tokens. Default: as many as help."""
    image_size: Annotated[int, Field(ge=16, le=2048)] | None = None
    """The side, in pixels, of the square that the backbone sees. Default: by model and images."""
    augment: bool = False
    """Also crop and mirror training images. Leave it off if edges or direction carry meaning."""

    epochs: Count | None = None
    """Train mlp, rnn and the backbones for exactly this many epochs. Default: while it helps."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The learning rate of mlp, rnn and the backbones. Default: by method and backbone."""
    batch_size: Count | None = None
    """Rows in a training step. Default: by the number and length of rows."""
    weight_decay: Strength = 0.01
    """AdamW's weight decay."""
    l1: Strength = 0.0
    """An L1 penalty on the weights of linear, mlp, rnn and every linear head."""
    l2: Strength | None = None
    """An L2 penalty on the same weights. Default: searched for linear and probe, else none."""
    degree: Annotated[int, Field(ge=1, le=6)] = 1
    """Give linear the products and powers of a table's numbers, up to this degree."""
    top_blocks: Count | None = None
    """The blocks that top trains. Default: a third of the backbone's."""
    lora_rank: Count = 8
    """The rank of lora's adapters."""
    student_blocks: Count | None = None
    """The blocks that distil keeps. Default: half of the backbone's."""
    mlp_widths: Annotated[tuple[Count, ...], CommaSeparated, Field(min_length=1)] = (256,)
    """The widths of mlp's hidden layers, joined by commas."""

    time_limit: Annotated[float, Field(gt=0)] | None = None
    """Finish within this many seconds, downloads aside, and put any spare time to use."""
    search: Annotated[tuple[str, ...], BeforeValidator(_as_assignments)] = ()
    """OPTION=A,B,C tries each value of a numeric option on validation rows; repeatable."""
    refit: Annotated[bool | Literal["all"] | None, BeforeValidator(_as_refit)] = None
    """Refit the best method from the start; "all" adds the test rows. Default: a quick refit."""

    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    """Test every row once, by running the comparison on this many folds."""
    repeats: Count = 1
    """Run this many splits and training seeds, to show how much each moves the score."""
    learning_curve: bool = False
    """Also train on smaller shares of the rows, to show whether more labels would help."""
    slice: Repeatable = ()
    """Score the best model on each value of this column; repeatable."""
    no_examples: bool = False
    """Keep the data's own texts and images out of the report."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the split and the training."""
    device: Device = "auto"
    """Where to compute. auto takes a GPU when there is one."""
    precision: Precision = "auto"
    """The backbone's arithmetic. auto takes bf16 or fp16 where the hardware is faster with it."""
    devices: Count = 1
    """Share the work among this many GPUs of this machine, or processes on its CPU."""
    track: Literal["tensorboard", "mlflow", "wandb"] | None = None
    """Log the training curves and the scores to this tracker too."""

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Self:
        """Check the options, and report all their faults at once."""
        try:
            return cls.model_validate({_keyword(name): value for name, value in options.items()})
        except ValidationError as error:
            raise InputError(explain(error)) from None


RUNTIME_OPTIONS = {"devices", "track"}
"""A stopped run can go on with other values of these."""

EARLY_STOPPING = "Early stopping is on by default. To train for a fixed time, use --epochs."
HINTS = {
    "lr": "Use --learning-rate.",
    "fp16": "Use --precision fp16.",
    "bf16": "Use --precision bf16.",
    "amp mixed_precision": "Use --precision.",
    "patience early_stopping early_stopping_patience": EARLY_STOPPING,
    "num_train_epochs num_epochs max_epochs": "Use --epochs.",
    "bs per_device_train_batch_size": "Use --batch-size.",
    "wd": "Use --weight-decay.",
    "max_length max_seq_length max_len": "Use --max-tokens.",
    "model_name model_name_or_path": "Use --backbone.",
    "output output_dir": "Use --out.",
    "target": "Use --label.",
}


def explain(error: ValidationError, known: Sequence[str] = tuple(Recipe.model_fields)) -> str:
    faults = []
    for fault in error.errors():
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            hint = instead_of(name) or suggestion(name, known)
            faults.append(f'There is no option "{name}".{hint}')
        else:
            rule = fault["msg"].replace("Input should", "it should").removeprefix("Value error, ")
            faults.append(f"{flag(name)} cannot be {fault['input']}: {rule}.")
    return " ".join(faults)


def instead_of(option: str) -> str:
    """What to use in the place of an option of other training scripts."""
    name = _keyword(option.lstrip("-").partition("=")[0].lower())
    return next((f" {hint}" for names, hint in HINTS.items() if name in names.split()), "")


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _keyword(name: str) -> str:
    return name.replace("-", "_")
