"""Results with the data's own texts taken out, for a report that is to be passed on."""

import re
from collections import Counter
from collections.abc import Mapping

import pyarrow as pa

from topwork.service.evaluation.class_scores import Label, as_set
from topwork.service.results import MAX_ROWS_OF_A_RARE_NAME, ReportSamples, Results, Slice

Aliases = Mapping[str, str]


def aliases_for(results: Results, predictions: pa.Table | None = None) -> Aliases:
    """A name that only one or two rows have is a row's text, as when a cell has slipped."""
    rare = results.task.rare
    if rare is None:  # A run of format 1 counted only its test rows.
        labels = predictions["label"].to_pylist() if predictions and results.task.classes else []
        counts = Counter(name for label in labels for name in as_set(label))
        names = sorted({*results.task.classes, *counts})
        rare = [name for name in names if counts[name] <= MAX_ROWS_OF_A_RARE_NAME]
    return {name: f"(rare label {number})" for number, name in enumerate(rare, start=1)}


def of_results(results: Results, aliases: Aliases) -> Results:
    """Notices quote cells. Of what they quote, only the names of columns and classes may stay."""
    shown = {name: name for name in (*results.data.columns, *results.task.classes)} | {**aliases}
    names = "|".join(map(re.escape, sorted(shown, key=len, reverse=True)))
    quotation = re.compile(f'"({names})"|"[^"]*"')

    def blanked(text: str) -> str:
        return quotation.sub(lambda match: f'"{shown.get(match[1], "…")}"', text)

    results = results.model_copy(deep=True)
    results.notices = list(map(blanked, results.notices))
    results.task.classes = [shown[name] for name in results.task.classes]
    results.task.positive = results.task.positive and shown[results.task.positive]
    for finding in results.findings:
        finding.evidence = blanked(finding.evidence)
    for worse in results.against.worse if results.against else ():
        worse.label = aliases.get(worse.label, worse.label)
    for slices in results.slices.values():
        _hide_rare_values(slices)
    return results


def of_predictions(table: pa.Table, aliases: Aliases) -> pa.Table:
    def renamed(label: Label) -> Label:
        if isinstance(label, list):
            return [aliases.get(name, name) for name in label]
        return label and aliases.get(label, label)

    for name in ("label", "prediction") if aliases else ():
        column = pa.array(map(renamed, table[name].to_pylist()), table[name].type)
        table = table.set_column(table.column_names.index(name), name, column)
    chances = {f"p_{name}": f"p_{alias}" for name, alias in aliases.items()}
    return table.rename_columns([chances.get(name, name) for name in table.column_names])


def of_samples(samples: ReportSamples, aliases: Aliases) -> ReportSamples:
    groups = [
        aliases.get(group) or " + ".join(aliases.get(name, name) for name in group.split(" + "))
        for group in samples.groups
    ]
    return ReportSamples(mistakes=[], groups=groups, maps=samples.maps)


def _hide_rare_values(slices: list[Slice]) -> None:
    rare = (each for each in slices if each.rows <= MAX_ROWS_OF_A_RARE_NAME)
    for number, each in enumerate(rare, start=1):
        each.value = f"(rare value {number})"
