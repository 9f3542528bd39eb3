"""What the report shows of single rows: the worst mistakes, and maps of a sample."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from topwork.finetune.backbones.tensors import dense, to_device
from topwork.finetune.core.budget import OutOfTime
from topwork.finetune.data import images
from topwork.finetune.data.cells import as_text
from topwork.finetune.data.examples import Examples, Roles, Rows
from topwork.finetune.models.inference import outputs_of
from topwork.finetune.models.model import Model
from topwork.finetune.models.network import Scaler
from topwork.finetune.models.pipeline import Outputs
from topwork.service import loading, run_folder
from topwork.service.evaluation.comparison import Comparison
from topwork.service.results import Mistake, ReportSamples

MISTAKES = 12
MAX_CHARACTERS, MAX_COLUMNS = 300, 6
GROUPS_MAPPED, ROWS_MAPPED, MIN_MAPPED = 7, 200, 8
SECONDS_TO_MAP = 1.5


def write(comparison: Comparison, best: Model, out: Path) -> None:
    rows, groups = _rows_to_map(comparison)
    maps, budget = {}, comparison.context.budget
    with suppress(OutOfTime):
        budget.check(SECONDS_TO_MAP)
        views = _views(comparison, rows, out) if len(rows) >= MIN_MAPPED else {}
        for name, vectors in views.items():
            budget.check(SECONDS_TO_MAP)
            maps[name] = _flattened(vectors)
    found = ReportSamples(
        mistakes=[] if comparison.context.recipe.no_examples else _mistakes(comparison, best),
        groups=groups,
        maps=maps,
    )
    (out / run_folder.REPORT_SAMPLES).write_text(found.model_dump_json(), encoding="utf-8")


def excerpt(examples: Examples, roles: Roles, row: int) -> dict[str, str]:
    """The start of a row's texts, and then of its other cells."""
    names = [name for kind in ("text", "table") for name in roles.modalities.get(kind, [])]
    cells = {
        name: as_text(examples.table[examples.require(name)][row].as_py()).removesuffix(" 00:00:00")
        for name in names[:MAX_COLUMNS]
    }
    return {
        name: cell[:MAX_CHARACTERS] + "…" * (len(cell) > MAX_CHARACTERS)
        for name, cell in cells.items()
        if cell
    }


def _mistakes(comparison: Comparison, best: Model) -> list[Mistake]:
    outputs, test = comparison.trained[best.method].test_outputs, comparison.dataset.test
    misses = best.task.misses(outputs, comparison.on_test(best.method).truth.values)
    rows: Rows = np.flatnonzero(misses)
    table = best.tabulate(Outputs(outputs[rows], {}), probabilities=False)
    sureness = (
        table["confidence"].to_numpy() if "confidence" in table.column_names else misses[rows]
    )
    order = np.argsort(-sureness, kind="stable")[:MISTAKES]
    rows, table = rows[order], table.take(order)
    given = comparison.dataset.test_as_given
    labels, said = test.label_column.take(rows).to_pylist(), best.task.predictions(table).tolist()
    return [
        Mistake(
            place=given.where([row]),
            cells=excerpt(given, best.roles, row),
            thumbnail=_thumbnail(test, best.roles, row),
            label=label,
            prediction=prediction,
            confidence=answer.get("confidence"),
        )
        for row, label, prediction, answer in zip(
            rows.tolist(), labels, said, table.to_pylist(), strict=True
        )
    ]


def _thumbnail(examples: Examples, roles: Roles, row: int) -> str | None:
    for name in roles.modalities.get("image", []):
        (found,) = images.map_files(images.thumbnail, examples.table[name][row : row + 1])
        return None if isinstance(found, images.Unreadable) else found
    return None


def _rows_to_map(comparison: Comparison) -> tuple[Rows, list[str]]:
    """Validation rows, since training rows would flatter the fine-tuned map."""
    rows = np.random.default_rng(0).permutation(comparison.context.split.validation)
    groups = comparison.dataset.task.headings(comparison.dataset.seen.labels[rows])
    common = [name for name, _ in Counter(groups).most_common(GROUPS_MAPPED)]
    kept = np.flatnonzero(np.isin(groups, common))[:ROWS_MAPPED]
    return rows[kept], groups[kept].tolist()


def _views(comparison: Comparison, rows: Rows, out: Path) -> dict[str, Tensor]:
    context, cpu = comparison.context, torch.device("cpu")
    split, hardware = context.split, context.hardware
    views = {"Raw features": dense(to_device(context.features.raw(split).inputs.batch(rows), cpu))}
    if embeddings := comparison.embeddings():
        views["Pretrained embeddings"] = _standardised(to_device(embeddings.batch(rows), cpu))
    tuned = [name for name, each in comparison.scored.items() if each.family == "fine-tuned"]
    if tuned and not comparison.dataset.has_few_rows:  # With few, it has learnt these rows too.
        name = comparison.best_of(tuned)
        encoder = loading.load_on(out / comparison.scored[name].model, hardware).network.encoder
        assert encoder
        inputs = comparison.context_of(name).features.pretrained(split, joined=True).inputs
        vectors = outputs_of(encoder, inputs, rows, hardware, budget=context.budget)
        views[f"Fine-tuned embeddings ({name})"] = _standardised(vectors)
    return views


def _standardised(vectors: Tensor) -> Tensor:
    """As a head sees them."""
    scaler = Scaler(vectors.shape[1])
    scaler.fit(vectors, per_column=True)
    scaled: Tensor = scaler(vectors)
    return scaled


def _flattened(vectors: Tensor) -> list[tuple[float, float]]:
    from sklearn.manifold import TSNE

    centred = vectors.cpu() - vectors.cpu().mean(0)
    squares = (centred.square().sum(1)[:, None] - centred @ centred.T).numpy()
    distances = np.sqrt(np.maximum(squares + squares.T, 0))
    settings = {"perplexity": min(20, len(vectors) / 4), "max_iter": 400, "random_state": 0}
    places = TSNE(metric="precomputed", init="random", method="exact", **settings)
    return [(round(x, 2), round(y, 2)) for x, y in places.fit_transform(distances).tolist()]
