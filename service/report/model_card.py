"""A short account of one model, which quotes none of its rows."""

from typing import get_args

from topwork.finetune.core import metrics
from topwork.finetune.core.errors import listed
from topwork.finetune.core.recipe import Kind
from topwork.service.evaluation.verdict import on_the_refit
from topwork.service.registry import METHODS, PRETRAINED
from topwork.service.report import redaction
from topwork.service.report.document import Block, Code, Document, Section, Table
from topwork.service.report.of_run import subtitle
from topwork.service.results import REFIT, Results
from topwork.service.wording import duration, figure, span


def document(results: Results, name: str) -> Document:
    results = redaction.of_results(results, redaction.aliases_for(results))
    refit = results.refit if name == REFIT else None
    trained, name = refit or results.scored[name], refit.method if refit else name
    family, columns = results.scored[name].family, results.data.columns
    kinds = get_args(Kind)
    inputs = {n: kind for n, role in columns.items() if (kind := role.partition(",")[0]) in kinds}
    backbones = " and ".join(map(str, results.backbones.values()))
    origin = f"from {backbones}" if family in (*PRETRAINED, "distilled") else "from scratch"
    held = [
        METHODS[name].holds,
        "a hash of each row that it was trained or chosen on, with the row's file and line",
        "the commonest words and categories, and the spread of each column",
    ]
    scores = [
        [metrics.title(metric), figure(metric, score.value), span(metric, score)]
        for metric, score in trained.test.items()
    ]
    use: list[Block] = [
        f"Inputs: {listed((f'{column} ({kind})' for column, kind in inputs.items()), 30)}.",
        *[f"Classes: {listed(results.task.classes, 30)}."] * bool(results.task.classes),
        Code("topwork predict THIS_FOLDER new.csv --out labelled.csv"),
    ]
    training = (
        f"Trained {origin} in {duration(trained.fit_seconds)}, with seed {results.seed} and "
        f"Topwork {results.versions['topwork']}. The scores hold for rows like its test rows."
    )
    caveats = on_the_refit(results) if refit else []
    caveats += ["With few rows, it has learnt the validation rows too."] * results.few_rows
    table = Table("", ["Score", "Value", "95% interval"], scores)
    return Document(
        f"Model card: {name}",
        subtitle(results),
        sections=[
            Section("Use", use),
            Section("Test scores", [*caveats, table, training]),
            Section("What it holds of the data", [f"It holds {'; '.join(filter(None, held))}."]),
        ],
    )
