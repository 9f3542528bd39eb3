"""The parts of a report that set the methods side by side."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import mean, stdev

from topwork.finetune.core import metrics
from topwork.service.registry import METHODS
from topwork.service.report.document import Axis, Block, Chart, Point, Series, Table
from topwork.service.results import Results, Scored
from topwork.service.wording import amount, as_flags, cross_validated, duration, figure, size, span

SEARCHED = {"k": "k", "l2": "L2 penalty", "penalty": "Penalty", "leaves": "Leaves"}
ON_THE_CHOICE = "The marked method was chosen on held-out rows. The test rows choose nothing."
ON_FEW_ROWS = "With so few rows, each was then trained again with the validation rows."


def score_axis(metric: str, part: str = "Test") -> Axis:
    return Axis(f"{part} {metrics.title(metric)}", is_share=metrics.is_share(metric))


def scoreboard(results: Results) -> Iterator[Block]:
    metric, scored = results.metric, results.scored
    # The floor is so far off that it would squeeze the others into a corner.
    drawn = {n: m for n, m in scored.items() if not METHODS[n].ignores_inputs or len(scored) < 3}
    scores = {name: method.test[metric] for name, method in scored.items()}
    yield Table(
        "",
        [
            "Method",
            score_axis(metric).title,
            "95% interval",
            "Validation",
            *["Cross-validation"] * results.is_cross_validated,
            "Training",
            "Rows a second",
            "Size",
        ],
        [
            [
                name + " (cut short)" * method.cut_short,
                figure(metric, scores[name].value),
                span(metric, scores[name]),
                figure(metric, method.validation[metric]),
                *[cross_validated(metric, method)] * results.is_cross_validated,
                duration(method.fit_seconds),
                f"{_speed(results, method):,.0f}",
                size(method.size_bytes),
            ]
            for name, method in scored.items()
        ],
        note=" ".join([ON_THE_CHOICE, *[ON_FEW_ROWS] * results.few_rows, *results.absences]),
        marked=list(scored).index(results.best),
        bars=[(s.low, s.value, s.high) if name in drawn else None for name, s in scores.items()],
    )
    costs = {
        ("training time", "Seconds"): lambda method: max(method.fit_seconds, 0.01),
        ("prediction time", "Milliseconds a row"): lambda method: 1000 / _speed(results, method),
        ("size", "Megabytes"): lambda method: method.size_bytes / 1e6,
    }
    for (cost, units), of in costs.items() if len(drawn) > 1 else ():
        dots = [Series(n, [(of(m), scores[n].value)], "named dots") for n, m in drawn.items()]
        yield Chart(f"Score against {cost}", dots, Axis(units, is_log=True), score_axis(metric))


def folds(results: Results) -> Iterator[Block]:
    if found := results.folds:
        metric, scores = results.metric, found.scores
        yield Table(
            "",
            ["Method", score_axis(metric).title, "95% interval", "Folds that chose it"],
            [
                [name, figure(metric, s.value), span(metric, s), str(found.chosen.count(name))]
                for name, s in scores.items()
            ],
            f"On {found.rows:,} rows, each tested once. The saved models are the first fold's.",
        )


def backbones(results: Results) -> Iterator[Block]:
    metric = results.metric
    for ranking in results.setup.rankings.values():
        yield Table(
            "",
            ["Backbone", score_axis(metric, "Held-out").title],
            [[each.name, _figure_if_any(metric, each.score)] for each in ranking],
            "Frozen, on a sample of the rows. A backbone's loss and speed can outweigh its score.",
            marked=0,
        )


def sweeps(results: Results) -> Iterator[Block]:
    metric = results.metric
    for name, method in results.scored.items():
        if method.sweep:
            yield Table(
                name,
                ["Options", score_axis(metric, "Held-out").title, "Training"],
                [
                    [
                        as_flags(each.options) + f" ({each.fault})" * bool(each.fault),
                        _figure_if_any(metric, each.score),
                        duration(each.seconds) if each.seconds else "",
                    ]
                    for each in method.sweep
                ],
                marked=[each.chosen for each in method.sweep].index(True),
            )


def all_scores(results: Results) -> Iterator[Block]:
    yield Table(
        "",
        ["Test score", *results.scored],
        [
            [
                metrics.title(name),
                *(figure(name, m.test[name].value) for m in results.scored.values()),
            ]
            for name in results.scored[results.best].test
        ],
    )


def training(results: Results) -> Iterator[Block]:
    curves = {name: method.curve for name, method in results.scored.items() if method.curve}
    if curves:
        # A baseline runs for many more epochs than the rest, which would leave them no room.
        shown = {n: c for n, c in curves.items() if METHODS[n].family != "baseline"} or curves
        lines = [Series(n, [(e.number, e.validation_score) for e in c]) for n, c in shown.items()]
        note = "Epoch 0 is a head solved on the frozen network."
        note *= any(curve[0].number == 0 for curve in shown.values())
        yield Chart(
            "Score by epoch", lines, Axis("Epoch"), score_axis(results.metric, "Validation"), note
        )
    for name, curve in curves.items():
        kept = (results.scored[name].history or {})["best_epoch"]
        lines = [
            Series(
                "training", [(e.number, e.train_loss) for e in curve if e.train_loss is not None]
            ),
            Series("validation", [(e.number, e.validation_loss) for e in curve]),
            Series(
                "kept", [(e.number, e.validation_loss) for e in curve if e.number == kept], "ring"
            ),
        ]
        note = "Compare the shapes, not the heights: only validation loss is calibrated."
        yield Chart(f"{name}: loss", lines, Axis("Epoch"), Axis("Loss"), note)
    for name, method in results.scored.items():
        if method.search and not method.curve:
            yield _search(name, method, results.metric)


def _search(name: str, method: Scored, metric: str) -> Chart:
    key = next(key for key in SEARCHED if key in method.choice)
    is_by_loss = (method.search or {}).get("is_by_loss")
    lines, chosen = defaultdict[str, list[Point]](list), list[Point]()
    for trial in method.trials:
        others = (f"{n} {value}" for n, value in trial.choice.items() if n not in (key, "rounds"))
        point = float(trial.choice[key]), trial.loss if is_by_loss else trial.score
        lines[", ".join(others)].append(point)
        chosen += [point] * (trial.choice == method.choice)
    return Chart(
        f"{name}: the search",
        [*(Series(*line) for line in lines.items()), Series("chosen", chosen, "ring")],
        Axis(SEARCHED[key], is_log=all(x > 0 for line in lines.values() for x, _ in line)),
        Axis("Validation loss") if is_by_loss else score_axis(metric, "Validation"),
    )


def repeats(results: Results) -> Iterator[Block]:
    metric = results.metric

    def cells(scores: list[float]) -> list[str]:
        if len(scores) < 2:
            return ["", ""]
        return [figure(metric, mean(scores)), f"± {amount(metric, stdev(scores))}"]

    if results.repeats:
        yield Table(
            "",
            ["Method", "Mean over splits", "Spread", "Mean over seeds", "Spread"],
            [[name, *cells(r.splits), *cells(r.seeds)] for name, r in results.repeats.items()],
            f"Test {metrics.title(metric)}, with its standard deviation.",
        )


def learning_curve(results: Results) -> Iterator[Block]:
    if not (curve := results.learning_curve):
        return
    lines = [
        Series(name, [(n, s) for n, s in zip(curve.rows, scores, strict=True) if s is not None])
        for name, scores in curve.scores.items()
        if not METHODS[name].ignores_inputs or len(curve.scores) == 1
    ]
    yield Chart(
        "Score by rows", lines, Axis("Training rows", is_log=True), score_axis(results.metric)
    )
    yield Table(
        "",
        ["Training rows", *(f"{rows:,}" for rows in curve.rows)],
        [
            [name, *("" if score is None else figure(results.metric, score) for score in scores)]
            for name, scores in curve.scores.items()
        ],
    )


def slices(results: Results) -> Iterator[Block]:
    for column, found in results.slices.items():
        metric = found[0].metric
        yield Table(
            f"{results.best}, by {column}",
            [column, score_axis(metric).title, "95% interval", "Rows"],
            [
                [s.value, figure(metric, s.score.value), span(metric, s.score), f"{s.rows:,}"]
                for s in found
            ],
            bars=[(s.score.low, s.score.value, s.score.high) for s in found],
        )


def against(results: Results) -> Iterator[Block]:
    if results.against and (worse := results.against.worse):
        yield Table(
            "",
            ["Class", "Old F1", "New F1", "Rows"],
            [[w.label, f"{w.old_f1:.1%}", f"{w.new_f1:.1%}", f"{w.rows:,}"] for w in worse],
            "A class with few rows can fall by chance.",
        )


def _figure_if_any(metric: str, score: float | None) -> str:
    return "" if score is None else figure(metric, score)


def _speed(results: Results, method: Scored) -> float:
    return results.rows.test / max(method.predict_seconds, 1e-4)
