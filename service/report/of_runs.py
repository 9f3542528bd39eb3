"""Several runs side by side."""

from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

from topwork.finetune.core import metrics
from topwork.service.evaluation import pairing
from topwork.service.report.document import Answer, Code, Document, Section, Table
from topwork.service.report.of_run import command, subtitle
from topwork.service.results import Results
from topwork.service.wording import amount, duration, figure, size, span, unit


def document(runs: Mapping[Path, Results]) -> Document:
    pairs, sentences = [], []
    for first, second in combinations(runs, 2):
        if not (found := pairing.between(second, first)):
            sentences.append(f"{first} and {second} have no test rows that are provably the same.")
            continue
        gain, metric, rows, is_weighted = found
        ahead = second if gain.low > 0 else first if gain.high < 0 else None
        low, value, high = (amount(metric, each) for each in (gain.low, gain.value, gain.high))
        of_what = f" of {metrics.title(metric)}" if metrics.is_share(metric) else ""
        gained = f"{value} {unit(metric)}{of_what}" + " (weighted)" * is_weighted
        pairs.append([f"{second} over {first}", gained, f"{low} to {high}", f"{rows:,}"])
        finding = f"{ahead} is better" if ahead else "The test cannot tell which is better"
        sentences.append(
            f"{finding}: {second} gains {gained} over {first} (95% interval {low} to {high})."
        )
        ways = {(runs[run].metric, runs[run].weighted) for run in (first, second)}
        if ways != {(metric, is_weighted)}:
            sentences.append("They were scored in different ways, and are paired in one.")
    header = ["Best model of", "Gain", "95% interval", "Shared test rows"]
    headline = "Paired on the test rows that they share" if pairs else "They cannot be paired"
    best = [_best_models(runs), *[Table("", header, pairs)] * bool(pairs)]
    commands = [b for run, r in runs.items() for b in (f"{run}: {subtitle(r)}", Code(command(r)))]
    return Document(
        f"{len(runs)} runs side by side",
        "Each run's best model was chosen on its own validation rows.",
        [Answer("Which run is better?", headline, sentences)],
        [
            Section("Best models", best, is_open=True),
            Section("Every method", [_every_method(runs)], is_open=True),
            Section("How to reproduce these runs", commands),
        ],
    )


def _best_models(runs: Mapping[Path, Results]) -> Table:
    rows = []
    for run, results in runs.items():
        metric, best = results.metric, results.scored[results.best]
        test = results.final_test[metric]
        score = f"{figure(metric, test.value)} {metrics.title(metric)}"
        costs = duration(best.fit_seconds), size(best.size_bytes), f"{results.rows.test:,}"
        rows.append([str(run), results.best, score, span(metric, test), *costs])
    header = ["Run", "Method", "Test score", "95% interval", "Training", "Size", "Test rows"]
    return Table("", header, rows, words=2)


def _every_method(runs: Mapping[Path, Results]) -> Table:
    def cell(results: Results, name: str) -> str:
        method, metric = results.scored.get(name), results.metric
        return figure(metric, method.test[metric].value) if method else ""

    names = dict.fromkeys(name for results in runs.values() for name in results.scored)
    rows = [[name, *(cell(results, name) for results in runs.values())] for name in names]
    headings = (f"{run} ({metrics.title(each.metric)})" for run, each in runs.items())
    return Table("", ["Method", *headings], rows)
