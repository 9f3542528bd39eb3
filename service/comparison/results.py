"""The shape of results.json. Every report is made from it alone."""

from typing import Literal

from pydantic import BaseModel, JsonValue

FORMAT = 1
Family = Literal["baseline", "frozen", "fine-tuned"]


class Interval(BaseModel):
    """A score and its 95% interval."""

    value: float
    low: float
    high: float


class Difference(Interval):
    """One method's test score minus another's, on the same rows."""

    method: str
    against: str


class Target(BaseModel):
    kind: str
    classes: list[str]
    labels: list[str]
    """The columns that are predicted."""
    positive: str | None = None


class RowCounts(BaseModel):
    train: int
    validation: int
    test: int
    left_out: int


class Data(BaseModel):
    name: str
    fingerprint: str
    columns: dict[str, str]
    """Each column's role."""


class Plan(BaseModel):
    """What is known before training."""

    format: int = FORMAT
    task: Target
    rows: RowCounts
    metric: str
    data: Data
    seed: int
    backbone: str | None
    device: str
    precision: str
    recipe: dict[str, JsonValue]
    notices: list[str]


class Scored(BaseModel):
    family: Family
    validation: dict[str, float]
    test: dict[str, Interval]
    fit_seconds: float
    """What this method would take alone: its own work and any that it shared with others."""
    predict_seconds: float
    precision: str
    model: str
    predictions: str
    rule: dict[str, float] = {}
    """The thresholds on probabilities, where it has any."""
    search: dict[str, JsonValue] | None = None
    history: dict[str, JsonValue] | None = None

    @property
    def kept_its_start(self) -> bool:
        return self.history is not None and self.history["best_epoch"] == 0


class Failed(BaseModel):
    error: str
    skipped: bool = False

    @property
    def state(self) -> str:
        return "skipped" if self.skipped else "failed"


class Results(Plan):
    best: str
    verdict: list[str]
    differences: dict[str, Difference]
    methods: dict[str, Scored | Failed]
    versions: dict[str, str]

    @property
    def scored(self) -> dict[str, Scored]:
        return {name: each for name, each in self.methods.items() if isinstance(each, Scored)}


class Evaluation(BaseModel):
    method: str
    rows: int
    left_out: int
    metric: str
    scores: dict[str, Interval]
    precision: str
    notices: list[str]
