"""A short account of one model, which quotes none of its rows."""

from topwork.finetune import metrics
from topwork.finetune.errors import listed
from topwork.service.comparison.results import Results
from topwork.service.methods import METHODS
from topwork.service.report.document import Block, Code, Document, Section, Table
from topwork.service.report.of_run import subtitle
from topwork.service.report.wording import duration, figure, span


def document(results: Results, name: str) -> Document:
    method, columns = results.scored[name], results.data.columns
    kinds = ("text", "image", "number", "category", "date")
    inputs = {n: kind for n, role in columns.items() if (kind := role.partition(",")[0]) in kinds}
    origin = "from scratch" if method.family == "baseline" else f"from {results.backbone}"
    held = [
        METHODS[name].holds,
        "a hash of each training and validation row, by which a known row can be recognised",
        "the commonest words and categories, and the spread of each column",
    ]
    scores = [
        [metrics.title(metric), figure(metric, score.value), span(metric, score)]
        for metric, score in method.test.items()
    ]
    use: list[Block] = [
        f"Inputs: {listed((f'{column} ({kind})' for column, kind in inputs.items()), 30)}.",
        *[f"Classes: {listed(results.task.classes, 30)}."] * bool(results.task.classes),
        Code("topwork predict THIS_FOLDER new.csv --out labelled.csv"),
    ]
    training = (
        f"Trained {origin} in {duration(method.fit_seconds)}, with seed {results.seed} and Topwork "
        f"{results.versions['topwork']}. The scores hold for rows like those it was tested on."
    )
    return Document(
        f"Model card: {name}",
        subtitle(results),
        sections=[
            Section("Use", use),
            Section(
                "Test scores", [Table("", ["Score", "Value", "95% interval"], scores), training]
            ),
            Section("What it holds of the data", [f"It holds {'; '.join(filter(None, held))}."]),
        ],
    )
