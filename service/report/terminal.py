"""Plans, results and scores, printed."""

import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from topwork.finetune.errors import counted, listed, printable
from topwork.service.comparison.results import Evaluation, Failed, Plan, Results
from topwork.service.report.wording import duration, metric_name, percent, span


def console(*, stderr: bool = False) -> Console:
    """Users' labels and paths are printed as they are, never read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    screen = console()
    screen.print(printable(text), soft_wrap=not screen.is_terminal)


def show_plan(plan: Plan) -> None:
    rows, classes = plan.rows, plan.task.classes
    roles = [f"{name} ({role})" for name, role in plan.data.columns.items()]
    left_out = f"; {rows.left_out:,} left out" if rows.left_out else ""
    methods = plan.recipe["methods"]
    facts = {
        "Data": plan.data.name,
        "Columns": listed(roles, 30),
        "Task": f"{plan.task.kind}, {counted(len(classes), 'class')}: {listed(classes, 5)}",
        "Split": f"{rows.train:,} train, {rows.validation:,} validation, {rows.test:,} test"
        f"{left_out} (seed {plan.seed})",
        "Methods": ", ".join(map(str, methods)) if isinstance(methods, list) else None,
        "Backbone": plan.backbone,
        "Device": f"{plan.device}, {plan.precision}",
    }
    for name, fact in facts.items():
        if fact:
            say(f"{name:<10}{fact}")
    say("")


def show_results(results: Results, folder: Path) -> None:
    table = Table("Method", "Kind", box=box.SIMPLE_HEAD, pad_edge=False)
    metric = results.metric
    for heading in "Validation", f"Test {metric_name(metric)}", "95% interval", "Training":
        table.add_column(heading, justify="right")
    for name, method in results.methods.items():
        if isinstance(method, Failed):
            table.add_row(name, "failed")
            continue
        table.add_row(
            name,
            method.family,
            percent(method.validation[metric]),
            percent(method.test[metric].value),
            span(method.test[metric]),
            duration(method.fit_seconds),
            style="bold" if name == results.best else None,
        )
    console().print(table)
    for name, method in results.methods.items():
        if isinstance(method, Failed):
            say(f"{name} failed: {method.error}.")
    for sentence in results.verdict:
        say(sentence)
    new = "new-images/" if "image" in results.data.columns.values() else "new.csv"
    command = f"topwork predict {shlex.quote(str(folder))} {new} --out labelled.csv"
    console().print(printable(f"\nNext: {command}"), soft_wrap=True)  # Unbroken, to be copied.


def show_evaluation(evaluation: Evaluation) -> None:
    say(f"{evaluation.method} on {counted(evaluation.rows, 'row')}:")
    for metric, score in evaluation.scores.items():
        say(f"  {metric_name(metric):<10}{percent(score.value):>6}  (95% interval {span(score)})")
