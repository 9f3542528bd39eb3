"""What the report shows of single rows: the worst mistakes, and maps of a sample."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import Tensor

from topwork.finetune import deadline, model_folder
from topwork.finetune.data import images
from topwork.finetune.data.cells import as_text
from topwork.finetune.encoding.bags import dense
from topwork.finetune.examples import Examples, Roles, Rows
from topwork.finetune.model import Model
from topwork.finetune.network import Scaler
from topwork.finetune.pipeline import Outputs
from topwork.finetune.training.inference import outputs_of
from topwork.service.comparison import folder
from topwork.service.comparison.results import PRETRAINED, Glimpses, Mistake, Scored
from topwork.service.comparison.runner import Comparison
from topwork.service.methods import BUILDERS

MISTAKES = 12
MOST_CHARACTERS, MOST_COLUMNS = 300, 6
GROUPS_MAPPED, ROWS_MAPPED, FEWEST_MAPPED = 7, 200, 8
SECONDS_TO_MAP = 1.5


def write(comparison: Comparison, scored: Mapping[str, Scored], best: Model, out: Path) -> None:
    rows, groups = _rows_to_map(comparison)
    maps = {}
    with suppress(deadline.OutOfTime):
        deadline.check(SECONDS_TO_MAP)
        views = _views(comparison, scored, rows, out) if len(rows) >= FEWEST_MAPPED else {}
        for name, vectors in views.items():
            deadline.check(SECONDS_TO_MAP)
            maps[name] = _flattened(vectors)
    found = Glimpses(
        mistakes=[] if comparison.recipe.no_examples else _mistakes(comparison, best),
        groups=groups,
        maps=maps,
    )
    (out / folder.GLIMPSES).write_text(found.model_dump_json(), encoding="utf-8")


def excerpt(examples: Examples, roles: Roles, row: int) -> dict[str, str]:
    """The start of a row's texts, and then of its other cells."""
    names = [name for kind in ("text", "table") for name in roles.modalities.get(kind, [])]
    cells = {
        name: as_text(examples.table[examples.require(name)][row].as_py()).removesuffix(" 00:00:00")
        for name in names[:MOST_COLUMNS]
    }
    return {
        name: cell[:MOST_CHARACTERS] + "…" * (len(cell) > MOST_CHARACTERS)
        for name, cell in cells.items()
        if cell
    }


def _mistakes(comparison: Comparison, best: Model) -> list[Mistake]:
    outputs, test = comparison.outputs[best.method], comparison.test
    misses = best.task.misses(outputs, comparison.graded[best.method].truth.targets)
    rows: Rows = np.flatnonzero(misses)
    table = best.tabulate(Outputs(outputs[rows], {}), probabilities=False)
    sureness = (
        table["confidence"].to_numpy() if "confidence" in table.column_names else misses[rows]
    )
    order = np.argsort(-sureness, kind="stable")[:MISTAKES]
    rows, table = rows[order], table.take(order)
    given = comparison.data.as_given(comparison.data.split.test)
    labels, said = test.facts["label"].take(rows).to_pylist(), best.task.predictions(table).tolist()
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
    rows = np.random.default_rng(0).permutation(comparison.split.validation)
    groups = comparison.data.task.headings(comparison.seen.fact("label")[rows])
    common = [name for name, _ in Counter(groups).most_common(GROUPS_MAPPED)]
    kept = np.flatnonzero(np.isin(groups, common))[:ROWS_MAPPED]
    return rows[kept], groups[kept].tolist()


def _views(
    comparison: Comparison, scored: Mapping[str, Scored], rows: Rows, out: Path
) -> dict[str, Tensor]:
    features, split, hardware = comparison.features, comparison.split, comparison.hardware
    views = {"Raw features": dense(features.raw(split).inputs.batch(rows))}
    if families := {method.family for method in scored.values()} & set(PRETRAINED):
        joined = "frozen" not in families
        features = comparison.features_of(n for n, m in scored.items() if m.family in families)
        views["Pretrained embeddings"] = _standardised(
            features.embeddings(split, joined=joined).batch(rows)
        )
    tuned = [name for name, each in scored.items() if each.family == "fine-tuned"]
    if tuned and not comparison.data.has_few_rows:  # With few, it has learnt these rows too.
        name = comparison.best_of(tuned)
        encoder = model_folder.load(out / scored[name].model, BUILDERS, hardware).network.encoder
        assert encoder
        inputs = comparison.features_of([name]).pretrained(split, joined=True).inputs
        views[f"Fine-tuned embeddings ({name})"] = _standardised(
            outputs_of(encoder, inputs, rows, hardware)
        )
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
