"""How the best model does on each class, and how far its confidence can be believed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import pyarrow as pa

from topwork.service.evaluation.class_scores import Label, as_set, class_scores
from topwork.service.report.document import Axis, Block, Chart, Series, Table
from topwork.service.results import Target
from topwork.service.wording import on_weights

MAX_IN_A_MATRIX, MAX_PAIRS, MAX_CURVES = 12, 15, 4
MAX_CLASSES_LISTED = 1_000
BINS = 15
THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
MIN_CHANCE_JUDGED = 0.05
"""Most labels of a set are all but ruled out, and would make any model look calibrated."""
PRECISION, RECALL = Axis("Precision", is_share=True), Axis("Recall", is_share=True)


def scores(table: pa.Table, task: Target) -> Iterator[Block]:
    labels, predictions = table["label"].to_pylist(), table["prediction"].to_pylist()
    weights = table["weight"].to_numpy()
    found = class_scores(labels, predictions, weights)
    worst = sorted(found, key=lambda name: found[name].f1)
    if not worst:
        return
    if len(found) > MAX_CURVES:
        dots = [(each.recall, each.precision) for each in found.values()]
        yield Chart("Each class", [Series("", dots, "dots")], RECALL, PRECISION)
    wanted = [task.positive] if task.positive else worst
    traced = [name for name in wanted if name in found and name in task.classes]
    curves = [
        Series(name, _precision_by_recall(table, name, labels), "line")
        for name in traced[:MAX_CURVES]
    ]
    if curves:
        note = "The weakest classes." * (len(traced) > MAX_CURVES)
        yield Chart("Precision against recall", curves, RECALL, PRECISION, note)
    classes = list(dict.fromkeys([*task.classes, *found]))
    if (confusions := _confusions(labels, predictions, weights, classes)).rows:
        yield confusions
    yield Table(
        "Scores by class, weakest first",
        ["Class", "F1", "Precision", "Recall", "Test rows"],
        [
            [name, f"{s.f1:.1%}", f"{s.precision:.1%}", f"{s.recall:.1%}", f"{s.rows:,}"]
            for name in worst[:MAX_CLASSES_LISTED]
            for s in [found[name]]
        ],
        on_weights(weights),
    )


def confidence(table: pa.Table, task: Target) -> Iterator[Block]:
    labels, sure = table["label"].to_pylist(), table["confidence"].to_numpy()
    pairs = zip(labels, table["prediction"].to_pylist(), strict=True)
    is_right = np.array([as_set(label) == as_set(prediction) for label, prediction in pairs])
    weights = table["weight"].to_numpy()
    stated, happened, counts = sure, is_right, weights
    if pa.types.is_list(table["label"].type):
        stated = np.concatenate([table[f"p_{name}"] for name in task.classes])
        happened = np.concatenate([[name in each for each in labels] for name in task.classes])
        judged = stated >= min(MIN_CHANCE_JUDGED, stated.max())
        stated, happened = stated[judged], happened[judged]
        counts = np.tile(weights, len(task.classes))[judged]
    points, error = reliability(stated, happened, counts)

    def above(floor: float) -> tuple[float, float]:
        """The share of the rows that are answered, and of those that are right."""
        kept = weights * (sure >= floor)
        return kept.sum() / weights.sum(), kept @ is_right / kept.sum()

    lowest = min(map(min, points))
    yield Chart(
        "Reliability",
        [Series("", points), Series("perfectly calibrated", [(lowest, lowest), (1, 1)], "guide")],
        Axis("Stated probability", is_share=True),
        Axis("Share that was right", is_share=True),
        f"On average the two differ by {error:.3f}: the expected calibration error, over "
        f"{len(points)} bins of equal count. Few rows inflate it.",
    )
    floors = np.unique(np.quantile(sure, np.linspace(0, 0.95, 40), method="lower"))
    trade = list(map(above, floors))
    answered = Axis("Rows answered, surest first", is_share=True)
    right = Axis("Right", is_share=True)
    yield Chart("Answering only when sure", [Series("", trade, "line")], answered, right)
    yield Table(
        "Rows above each threshold",
        ["Confidence at least", "Rows answered", "Share of rows", "Right"],
        [
            [f"{floor:.0%}", f"{rows:,}", *(f"{share:.1%}" for share in above(floor))]
            for floor in THRESHOLDS
            if (rows := (sure >= floor).sum())
        ],
        on_weights(weights),
    )


def reliability(
    stated: np.ndarray, happened: np.ndarray, weights: np.ndarray
) -> tuple[list[tuple[float, float]], float]:
    """Each bin's mean probability and frequency, and the expected calibration error."""
    # Ties must not fall by file order.
    shuffled = np.random.default_rng(0).permutation(len(stated))
    order = shuffled[np.argsort(stated[shuffled], kind="stable")]
    bins = np.array_split(order, np.clip(len(order) // 10, 1, BINS))
    sums = np.array([[weights[r] @ stated[r], weights[r] @ happened[r]] for r in bins])
    means = sums / np.array([[weights[rows].sum()] for rows in bins])
    return list(map(tuple, means.tolist())), float(np.abs(np.diff(sums)).sum() / weights.sum())


def _precision_by_recall(
    table: pa.Table, name: str, labels: Sequence[Label]
) -> list[tuple[float, float]]:
    from sklearn.metrics import precision_recall_curve

    is_true = [name in as_set(label) for label in labels]
    chances, weights = table[f"p_{name}"].to_numpy(), table["weight"].to_numpy()
    precision, recall, _ = precision_recall_curve(
        is_true, chances, sample_weight=weights, drop_intermediate=True
    )
    return list(zip(recall, precision, strict=True))[:: len(recall) // 200 + 1]


def _confusions(
    labels: Sequence[Label], predictions: Sequence[Label], weights: np.ndarray, classes: list[str]
) -> Table:
    """Weights are scaled to a mean of one, so that the cells add up to the number of rows."""
    is_matrix = len(classes) <= MAX_IN_A_MATRIX and isinstance(labels[0], str)
    cells, note = defaultdict[tuple[str, str], float](float), on_weights(weights)
    scaled = weights / weights.mean()
    for label, prediction, weight in zip(labels, predictions, scaled, strict=True):
        true, said = as_set(label), as_set(prediction)
        for pair in product(true, said) if is_matrix else product(true - said, said - true):
            cells[pair] += weight
    shown = ("{:,.1f}" if note else "{:,.0f}").format
    if is_matrix:
        counts = np.array([[cells[true, said] for said in classes] for true in classes])
        return Table(
            "Confusion matrix",
            ["True ↓, predicted →", *classes],
            [[name, *map(shown, row)] for name, row in zip(classes, counts, strict=True)],
            note,
            shades=(counts / counts.sum(1, keepdims=True).clip(min=1e-9)).tolist(),
        )
    pairs = sorted(cells, key=lambda pair: (-cells[pair], pair))[:MAX_PAIRS]
    listed = [[*pair, shown(cells[pair])] for pair in pairs]
    return Table("Most confused pairs", ["True", "Predicted", "Rows"], listed, note, words=2)
