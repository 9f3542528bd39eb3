"""Plans, results and scores, printed."""

import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from topwork.finetune.core import metrics
from topwork.finetune.core.errors import counted, listed, printable
from topwork.service.evaluation.verdict import on_the_old_model, on_the_refit
from topwork.service.results import (
    Candidate,
    Evaluation,
    Failed,
    Folds,
    Plan,
    Results,
    Slice,
    Target,
)
from topwork.service.wording import as_flags, cross_validated, duration, figure, span

MAX_COLUMNS_NAMED = 12


def console(*, stderr: bool = False) -> Console:
    """Users' labels and paths are printed as they are, never read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    screen = console()
    screen.print(printable(text), soft_wrap=not screen.is_terminal)


def show_plan(plan: Plan) -> None:
    rows = plan.rows
    left_out = f"; {rows.left_out:,} left out" if rows.left_out else ""
    methods = plan.recipe["methods"]
    cut = "by time" if plan.recipe["time"] else f"seed {plan.seed}"
    facts = {
        "Data": plan.data.name,
        "Columns": _columns(plan.data.columns),
        "Task": f"{_task(plan.task)}; judged by {metrics.title(plan.metric)}",
        "Split": f"{rows.train:,} train, {rows.validation:,} validation, {rows.test:,} test"
        f"{left_out} ({cut})",
        "Few rows": "quick methods are cross-validated; saved models learn the validation rows too"
        if plan.few_rows
        else None,
        "Methods": ", ".join(map(str, methods)) if isinstance(methods, list) else None,
        "Backbone": plan.backbone,
        "Device": f"{plan.device}, {plan.precision}",
    }
    for name, fact in facts.items():
        if fact:
            say(f"{name:<10}{fact}")
    say("")


def _columns(roles: dict[str, str]) -> str:
    """Each with its role, or by role where they are many."""
    if len(roles) <= MAX_COLUMNS_NAMED:
        return listed((f"{name} ({role})" for name, role in roles.items()), len(roles))
    named = {role: [n for n in roles if roles[n] == role] for role in dict.fromkeys(roles.values())}
    return "; ".join(f"{listed(names, 4)} ({role})" for role, names in named.items())


def _task(task: Target) -> str:
    if not task.classes:
        return f"{task.kind} of {listed(task.labels, 5)}"
    positive = f" ({task.positive} is positive)" if task.positive else ""
    return (
        f"{task.kind}, {counted(len(task.classes), 'class')}: {listed(task.classes, 5)}{positive}"
    )


def show_results(results: Results, folder: Path) -> None:
    for ranking in results.setup.rankings.values():
        _show_ranking(ranking, results.metric)
    table = Table("Method", "Kind", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    table.collapse_padding = results.is_cross_validated  # Its extra column must fit in 80.
    metric = results.metric
    folded = ["5 folds"] * results.is_cross_validated
    for heading in (
        "Validation",
        *folded,
        f"Test {metrics.title(metric)}",
        "95% interval",
        "Training",
    ):
        table.add_column(heading, justify="right", no_wrap=not heading.startswith("Test"))
    for name, method in results.methods.items():
        if isinstance(method, Failed):
            table.add_row(name, method.state)
            continue
        table.add_row(
            name,
            "cut short" if method.cut_short else method.family,
            figure(metric, method.validation[metric]),
            *[cross_validated(metric, method)] * results.is_cross_validated,
            figure(metric, method.test[metric].value),
            span(metric, method.test[metric]),
            duration(method.fit_seconds),
            style="bold" if name == results.best else None,
        )
    console().print(table)
    for sentence in [*results.absences, *_searched(results)]:
        say(sentence)
    if results.folds:
        _show_folds(results.folds, metric)
    _show_slices(results.slices)
    for sentence in [*results.verdict, *on_the_refit(results)]:
        say(sentence)
    is_folder = results.data.columns.get("path", "").startswith("not used: file names")
    new = "new-images/" if is_folder else "new.csv"
    command = f"topwork predict {shlex.quote(str(folder))} {new} --out labelled.csv"
    ending = f"\nReport: {folder / 'report.html'}\nNext: {command}"
    console().print(printable(ending), soft_wrap=True)  # Unbroken, to be copied.


def _show_ranking(ranking: list[Candidate], metric: str) -> None:
    table = Table("Backbone", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].overflow = "fold"
    table.add_column(f"Frozen {metrics.title(metric)} on a sample", justify="right")
    for each in ranking:
        score = "" if each.score is None else figure(metric, each.score)
        table.add_row(printable(each.name), score, style="bold" if each == ranking[0] else None)
    console().print(table)


def _show_folds(folds: Folds, metric: str) -> None:
    table = Table("Method", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in f"Test {metrics.title(metric)} over {len(folds.chosen)} folds", "95% interval":
        table.add_column(heading, justify="right")
    for name, score in folds.scores.items():
        table.add_row(name, figure(metric, score.value), span(metric, score))
    console().print(table)


def _searched(results: Results) -> list[str]:
    return [
        f"{name} did best with {as_flags(tried.options)}."
        for name, method in results.scored.items()
        for tried in method.sweep
        if tried.chosen
    ]


def show_evaluation(evaluation: Evaluation) -> None:
    weighted = ", weighted" * evaluation.weighted
    say(f"{evaluation.method} on {counted(evaluation.rows, 'row')}{weighted}:")
    width = max(len(metrics.title(metric)) for metric in evaluation.scores)
    for metric, score in evaluation.scores.items():
        name, value = metrics.title(metric), figure(metric, score.value)
        say(f"  {name:<{width}} {value:>8}  (95% interval {span(metric, score)})")
    _show_slices(evaluation.slices)
    for sentence in on_the_old_model(evaluation.against):
        say(sentence)


def _show_slices(slices: dict[str, list[Slice]]) -> None:
    for column, found in slices.items():
        metric = found[0].metric
        table = Table(printable(column), box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in "Rows", metrics.title(metric), "95% interval":
            table.add_column(heading, justify="right")
        for each in found:
            score = figure(metric, each.score.value), span(metric, each.score)
            table.add_row(printable(each.value), f"{each.rows:,}", *score)
        console().print(table)
