"""Every training option, declared once. Flags, keywords and the saved JSON derive from here."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from topwork.finetune.errors import InputError, suggestion

Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


def _as_sequence(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, PurePath) else value


def _split_at_commas(value: object) -> object:
    items = _as_sequence(value)
    if not isinstance(items, list | tuple):
        return items
    return [part.strip() for item in items for part in str(item).split(",") if part.strip()]


Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Strength = Annotated[float, Field(ge=0)]
ColumnNames = Annotated[tuple[str, ...], BeforeValidator(_as_sequence)]
CommaSeparated = BeforeValidator(_split_at_commas)


class Recipe(BaseModel):
    """The options of a run. One that is left as None is worked out from the data."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # Keeps `topwork --help` quick.
    )

    label: str | None = None
    """The column to predict. Default: the one called "label", or an image's folder."""
    input: ColumnNames = ()
    """A column to learn from; repeatable. Default: the images, or else the free text."""
    ignore: ColumnNames = ()
    """A column never to learn from; repeatable."""
    group: str | None = None
    """Rows that share a value in this column stay on one side of the split."""
    task: Literal["classification"] | None = None
    """The kind of target. Needed only when the labels could be quantities."""
    metric: str | None = None
    """The score that chooses k, the epoch and the best method: accuracy (default) or macro_f1."""
    validation_share: Share | None = None
    """The share of rows held out to choose by. Default: 0.1, up to 0.2 of a small set."""
    test_share: Share | None = None
    """The share of rows held out to score on. Default: 0.1, up to 0.2 of a small set."""

    methods: Annotated[tuple[str, ...], CommaSeparated] = ()
    """The methods to run, joined by commas. Default: all."""
    backbone: Annotated[str | None, BeforeValidator(_path_as_text)] = None
    """A transformers or timm model, by Hub name or folder. Default: MiniLM-L6 or DINOv2-small."""
    tokenizer: str | None = None
    """A tiktoken encoding or model name for the baselines. Default: the backbone's tokenizer."""
    max_tokens: Annotated[int, Field(ge=4)] | None = None
    """The tokens of each text that the backbone reads. Default: 256."""
    image_size: Annotated[int, Field(ge=16, le=2048)] | None = None
    """The side, in pixels, of the square that the backbone sees. Default: by model and images."""
    augment: bool = False
    """Also crop and mirror training images. Leave it off if edges or direction carry meaning."""

    epochs: Count | None = None
    """Train mlp, top and full for exactly this many epochs. Default: while it helps."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The learning rate of mlp, top and full. Default: by method and backbone."""
    batch_size: Count | None = None
    """Rows in a training step. Default: by the number and length of rows."""
    weight_decay: Strength = 0.01
    """AdamW's weight decay."""
    l1: Strength = 0.0
    """An L1 penalty on the weights of linear, mlp and every linear head."""
    l2: Strength | None = None
    """An L2 penalty on the same weights. Default: searched for linear and probe, else none."""
    top_blocks: Count | None = None
    """The blocks that top trains. Default: a third of the backbone's."""
    mlp_widths: Annotated[tuple[Count, ...], CommaSeparated, Field(min_length=1)] = (256,)
    """The widths of mlp's hidden layers, joined by commas."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the split and the training."""
    device: Device = "auto"
    """Where to compute. auto takes a GPU when there is one."""
    precision: Precision = "auto"
    """The backbone's arithmetic. auto takes bf16 or fp16 where the hardware is faster with it."""

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Self:
        """Check the options, and report all their faults at once."""
        try:
            return cls.model_validate({_keyword(name): value for name, value in options.items()})
        except ValidationError as error:
            raise InputError(explain(error)) from None


def explain(error: ValidationError) -> str:
    faults = []
    for fault in error.errors():
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            known = list(Recipe.model_fields)
            faults.append(f'There is no option "{name}".{suggestion(name, known)}')
        else:
            rule = fault["msg"].replace("Input should", "it should")
            faults.append(f"--{name.replace('_', '-')} cannot be {fault['input']}: {rule}.")
    return " ".join(faults)


def _keyword(name: str) -> str:
    return name.replace("-", "_")
