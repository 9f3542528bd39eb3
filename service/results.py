"""The shape of results.json, and of the other JSON that runs and evaluations give."""

from typing import Any, Literal

from pydantic import BaseModel, JsonValue

from topwork.finetune.core.errors import listed
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.core.trials import Epoch, HyperParams, Trial
from topwork.service.registry import Family

FORMAT = 2
REFIT = "refit"
NO_TEST = "no test"
"""The kind of finding under which the scores mean nothing."""
MAX_ROWS_OF_A_RARE_NAME = 2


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
    rare: list[str] | None = None
    """The labels that only one or two rows have. Format 1 did not record them."""


class RowCounts(BaseModel):
    train: int
    validation: int
    test: int
    left_out: int
    trained_on: int = 0
    """Of those left out, the given test rows that repeat a training or validation row."""


class Data(BaseModel):
    name: str
    held_out: dict[str, str]
    """The names of the sources that were given for validation and test."""
    fingerprint: str
    columns: dict[str, str]
    """Each column's role."""


class Plan(BaseModel):
    """What is known before training."""

    format: int = FORMAT
    task: Target
    rows: RowCounts
    few_rows: bool = False
    """If so, each saved model has learnt from the validation rows too."""
    metric: str
    data: Data
    seed: int
    backbone: str | None
    device: str
    precision: str
    recipe: dict[str, JsonValue]
    notices: list[str]


class Candidate(BaseModel):
    """A backbone, and the held-out score of a kernel head on a sample of the rows."""

    name: str
    score: float | None
    loss: float | None = None


class Setup(BaseModel):
    """What was settled before training."""

    options: HyperParams = {}
    """Values for options that the user left open."""
    rankings: dict[str, list[Candidate]] = {}
    train_share: float = 1.0
    seconds_a_row: float = 0.0
    """Through the frozen backbones, as measured under a time limit."""
    notices: list[str] = []

    def applied(self, recipe: Recipe) -> Recipe:
        return recipe.model_copy(update=self.options)


class Origin(BaseModel):
    name: str
    revision: str | None
    """Its commit on the Hub. A local folder has none."""

    def __str__(self) -> str:
        """As --backbone takes it."""
        return f"{self.name.partition('@')[0]}@{self.revision}" if self.revision else self.name


class Tried(BaseModel):
    """One combination of searched options, and its held-out score."""

    options: HyperParams
    score: float | None = None
    seconds: float = 0.0
    chosen: bool = False
    fault: str | None = None
    """That it diverged, ran out of memory, had no time or was cut short."""


class Scored(BaseModel):
    family: Family
    validation: dict[str, float]
    cross_validation: dict[str, float] | None = None
    test: dict[str, Interval]
    fit_seconds: float
    """What this method would take alone: its own work and any that it shared with others."""
    predict_seconds: float
    size_bytes: int
    precision: str
    model: str
    predictions: str
    rule: dict[str, float] = {}
    """The thresholds on probabilities, where it has any."""
    search: dict[str, Any] | None = None
    history: dict[str, Any] | None = None
    sweep: list[Tried] = []
    cut_short: bool = False

    @property
    def curve(self) -> list[Epoch]:
        return [Epoch(**epoch) for epoch in self.history["epochs"]] if self.history else []

    @property
    def trials(self) -> list[Trial]:
        return [Trial(**trial) for trial in self.search["trials"]] if self.search else []

    @property
    def choice(self) -> HyperParams:
        return self.trials[self.search["chosen"]].choice if self.search else {}

    @property
    def held_out(self) -> dict[str, float]:
        """On all the rows that it was chosen by."""
        return self.cross_validation or self.validation

    @property
    def kept_its_start(self) -> bool:
        return self.history is not None and self.history["best_epoch"] == 0


class Failed(BaseModel):
    error: str
    family: Family | None = None
    skipped: bool = False
    diverged: bool = False
    out_of_time: bool = False
    out_of_memory: bool = False

    @property
    def state(self) -> str:
        return "skipped" if self.skipped else "failed"


class Refit(BaseModel):
    """The best method, trained again on more rows."""

    method: str
    model: str
    rows: int
    fit_seconds: float
    test: dict[str, Interval]
    test_is_of_the_earlier_model: bool
    """True once it has learnt from the test rows, and cannot be scored itself."""
    cut_short: bool
    rule: dict[str, float] = {}


class Finding(BaseModel):
    kind: str
    evidence: str
    next_step: str
    clouds_the_score: bool = False

    def __str__(self) -> str:
        return f"{self.evidence} {self.next_step}"


class Slice(BaseModel):
    value: str
    rows: int
    metric: str
    score: Interval


class Worse(BaseModel):
    label: str
    rows: int
    old_f1: float
    new_f1: float


class Leak(BaseModel):
    """Columns that alone predict the label suspiciously well, and the test score without them."""

    columns: list[str]
    method: str | None = None
    score: Interval | None = None


class Contrast(BaseModel):
    """Two models' scores on the same rows."""

    new: float
    old: float
    difference: Interval
    rows: int


class Against(Contrast):
    """A new model against an old one, on the rows that neither trained on."""

    model: str
    decision: Literal["replace", "keep", "cannot tell"]
    metric: str
    weighted: bool = False
    shared_classes: Contrast | None = None
    """On the rows of the classes that both models have, where that is not all of them."""
    trained_on: int | None
    """None if a model cannot know its rows again."""
    worse: list[Worse]


class Repeats(BaseModel):
    """A method's test scores with each split, and with each training seed."""

    splits: list[float]
    seeds: list[float]


class Folds(BaseModel):
    """Test scores over all the folds, which hold each row once."""

    rows: int
    chosen: list[str]
    """The best method of each fold, by that fold's other rows."""
    score: Interval
    """Of those methods."""
    scores: dict[str, Interval]


class LearningCurve(BaseModel):
    rows: list[int]
    scores: dict[str, list[float | None]]
    last_gain: Interval | None
    """The best method's, from the second largest share of the rows to all of them."""


class Results(Plan):
    backbones: dict[str, Origin] = {}
    setup: Setup = Setup()
    best: str
    ties: list[str] = []
    """The other methods that the held-out rows do not show to be worse."""
    model: str
    """The one that the run folder stands for: the best method's, or its refit."""
    weighted: bool = False
    """Whether the test rows count by --weight."""
    leak: Leak | None = None
    verdict: list[str]
    differences: dict[str, Difference]
    """Over all the folds, if there are any."""
    folds: Folds | None = None
    folds_would_help: bool = False
    """Whether the test is small, and --folds could be used."""
    methods: dict[str, Scored | Failed]
    refit: Refit | None = None
    findings: list[Finding]
    slices: dict[str, list[Slice]]
    against: Against | None
    repeats: dict[str, Repeats]
    learning_curve: LearningCurve | None
    versions: dict[str, str]

    @property
    def tested(self) -> str:
        """That model, unless it has learnt the test rows."""
        return self.best if self.refit and self.refit.test_is_of_the_earlier_model else self.model

    @property
    def final_test(self) -> dict[str, Interval]:
        """The test scores of `tested`."""
        return (
            self.refit.test if self.refit and self.model == REFIT else self.scored[self.best].test
        )

    @property
    def is_cross_validated(self) -> bool:
        return any(each.cross_validation for each in self.scored.values())

    @property
    def failed(self) -> dict[str, Failed]:
        return {name: each for name, each in self.methods.items() if isinstance(each, Failed)}

    @property
    def absences(self) -> list[str]:
        """One sentence for each reason that methods have no model."""
        reasons = {name: f"{each.state}: {each.error}." for name, each in self.failed.items()}
        return [
            f"{listed(name for name in reasons if reasons[name] == reason)} {reason}"
            for reason in dict.fromkeys(reasons.values())
        ]

    @property
    def scored(self) -> dict[str, Scored]:
        return {name: each for name, each in self.methods.items() if isinstance(each, Scored)}


class Evaluation(BaseModel):
    method: str
    rows: int
    left_out: int
    trained_on: int | None
    """The rows that the model learnt from, which are not scored. None if it cannot tell."""
    truncated: int
    weighted: bool
    metric: str
    scores: dict[str, Interval]
    slices: dict[str, list[Slice]]
    against: Against | None
    precision: str
    findings: list[Finding]
    notices: list[str]


class Mistake(BaseModel):
    place: str
    cells: dict[str, str]
    thumbnail: str | None
    label: JsonValue
    prediction: JsonValue
    confidence: float | None


class ReportSamples(BaseModel):
    mistakes: list[Mistake]
    groups: list[str]
    """Of each row on the maps."""
    maps: dict[str, list[tuple[float, float]]]
