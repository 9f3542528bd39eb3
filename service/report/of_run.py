"""One run's report, from its folder alone."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from topwork.finetune.core.errors import counted, listed
from topwork.finetune.core.recipe import Recipe, flag
from topwork.service import run_folder
from topwork.service.report import of_classes, of_methods, of_quantities, redaction
from topwork.service.report.answers import answers
from topwork.service.report.document import (
    Block,
    Card,
    Cards,
    Chart,
    Code,
    Document,
    Section,
    Series,
    Table,
)
from topwork.service.results import Mistake, ReportSamples, Results
from topwork.service.wording import quantity


def document(run: Path, results: Results, *, no_examples: bool) -> Document:
    samples, table = run_folder.read_samples(run), run_folder.read_predictions(run, results.best)
    if no_examples or results.recipe["no_examples"]:
        aliases = redaction.aliases_for(results, table)
        results = redaction.of_results(results, aliases)
        table = redaction.of_predictions(table, aliases)
        samples = redaction.of_samples(samples, aliases)
    task = results.task
    of_target = of_classes if task.classes else of_quantities
    parts = {
        "Every method": of_methods.scoreboard(results),
        "Over all the folds": of_methods.folds(results),
        "The backbones, ranked": of_methods.backbones(results),
        "The options that were searched": of_methods.sweeps(results),
        "Findings and notices": iter(results.notices),
        "Classes that got worse": of_methods.against(results),
        "Slices": of_methods.slices(results),
        "How much luck moves the score": of_methods.repeats(results),
        "Would more labels help?": of_methods.learning_curve(results),
        f"Where {results.best} goes wrong": of_target.scores(table, task),
        "Confidence": of_target.confidence(table, task),
        "The most confident mistakes": _mistakes(samples),
        "Maps of the rows": _maps(samples),
        "Training curves and searches": of_methods.training(results),
        "All scores": of_methods.all_scores(results),
        "How to reproduce this run": _reproduction(results),
    }
    sections = [
        Section(title, list(each), title == "Every method") for title, each in parts.items()
    ]
    return Document(Path(results.data.name).name, subtitle(results), answers(results), sections)


def subtitle(results: Results) -> str:
    rows, task = results.rows, results.task
    classes = f" ({counted(len(task.classes), 'class')})" if task.classes else ""
    return (
        f"Predicting {listed(task.labels)}{classes}, from {rows.train:,} training, "
        f"{rows.validation:,} validation and {counted(rows.test, 'test row')}."
    )


def command(results: Results) -> str:
    words = ["topwork", "compare", results.data.name]
    for part, name in results.data.held_out.items():
        words += [f"--{part}", name]
    words += ["--against", results.against.model] if results.against else []
    options = Recipe.from_options(results.recipe).model_dump(exclude_defaults=True)
    for name, value in options.items():
        typed = flag(name)
        if name in ("methods", "mlp_widths"):
            value = ",".join(map(str, value))
        for each in value if isinstance(value, tuple) else [value]:
            is_like_a_flag = str(each).startswith("-")
            words += (
                [typed]
                if each is True
                else [f"{typed}={each}"]
                if is_like_a_flag
                else [typed, str(each)]
            )
    return shlex.join(words)


def _reproduction(results: Results) -> Iterator[Block]:
    yield Code(command(results))
    facts = {
        "Seed": str(results.seed),
        "Backbone": " and ".join(map(str, results.backbones.values())) or "none",
        "Hardware": f"{results.device}, {results.precision}",
        "Versions": ", ".join(map(" ".join, results.versions.items())),
        "Data fingerprint": results.data.fingerprint[:16],
    }
    yield Table("", ["Setting", "Value"], list(facts.items()), words=2)
    yield Table("", ["Column", "Role"], list(results.data.columns.items())[:200], words=2)


def _mistakes(samples: ReportSamples) -> Iterator[Block]:
    if samples.mistakes:
        yield "Test rows that the best model got plainly wrong. Some may be mislabelled."
        yield Cards(list(map(_card, samples.mistakes)))


def _card(mistake: Mistake) -> Card:
    def shown(value: object, other: object) -> str:
        if isinstance(value, float) and isinstance(other, float):
            return quantity(value, value - other)
        if isinstance(value, list) and isinstance(other, list):
            return ", ".join(map(shown, value, other + value, strict=False)) or "(none)"
        return str(value)

    sure = "" if mistake.confidence is None else f" ({mistake.confidence:.1%})"
    lines = [
        *mistake.cells.items(),
        ("Labelled", shown(mistake.label, mistake.prediction)),
        ("Predicted", shown(mistake.prediction, mistake.label) + sure),
    ]
    return Card(mistake.place, lines, mistake.thumbnail)


def _maps(samples: ReportSamples) -> Iterator[Block]:
    if samples.maps:
        yield (
            "Validation rows of the commonest groups, laid out by t-SNE so that like rows lie "
            "close. The cleaner the islands, the easier the task. Long distances mean nothing."
        )
    for title, places in samples.maps.items():
        rows = list(zip(samples.groups, places, strict=True))
        names = sorted(set(samples.groups))
        yield Chart(
            title, [Series(n, [p for group, p in rows if group == n], "dots") for n in names]
        )
