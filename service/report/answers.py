"""The four questions at the top of a report."""

from topwork.finetune.core import metrics
from topwork.service.evaluation import verdict
from topwork.service.registry import FROM_SCRATCH
from topwork.service.report.document import Answer
from topwork.service.results import NO_TEST, REFIT, Results
from topwork.service.wording import amount, figure, unit

MAX_STEPS = 3
NARROW, WIDE = 0.05, 0.1
"""How far an interval reaches: in a share or in R², or for an error, in twice that error."""


def answers(results: Results) -> list[Answer]:
    return [_which(results), _worth(results), _trust(results), _next(results)]


def _which(results: Results) -> Answer:
    score = figure(results.metric, results.final_test[results.metric].value)
    title = "weighted " * results.weighted + metrics.title(results.metric)
    headline = f"{results.best}, with {score} {title}"
    headline += " once refitted" * (results.tested == REFIT)
    if folds := results.folds:
        score = figure(results.metric, folds.score.value)
        headline = f"{results.best}; {len(folds.chosen)} folds give {score} {title}"
    if results.against and results.against.decision != "replace":
        headline = verdict.decision(results.against).format("the old model")
    sentences = [*verdict.on_the_old_model(results.against), *verdict.on_the_best(results)]
    sentences += verdict.on_the_refit(results)
    return Answer("Which model should we use?", headline, sentences)


def _worth(results: Results) -> Answer:
    sentences = verdict.on_transfer(results)
    if not (gain := results.differences.get("fine-tuning")):
        headline = "It was not tested"
        needs = "That takes text or images, and both a frozen and a fine-tuned method to finish."
        sentences = [needs, *sentences]
    elif verdict.is_undecided_for_time("fine-tuning", results):
        headline = "There was not time to tell"
    elif verdict.is_disputed("fine-tuning", results):
        headline = "The evidence is mixed"
    elif gain.low > 0 and results.scored[results.best].family in FROM_SCRATCH:
        headline = f"It beat frozen features, but {results.best} was chosen"
    elif gain.low > 0 or gain.high < 0:
        size = f"{amount(results.metric, abs(gain.value))} {unit(results.metric)}"
        headline = f"Yes, it gained {size}" if gain.low > 0 else f"No, it lost {size}"
    else:
        headline = "The test cannot tell"
    return Answer("Was fine-tuning worth it?", headline, sentences)


def _trust(results: Results) -> Answer:
    metric = results.metric
    score = results.folds.score if results.folds else results.final_test[metric]
    doubts = [finding.evidence for finding in results.findings if finding.clouds_the_score]
    reach = max(score.high - score.value, score.value - score.low)
    size = reach if metrics.sign(metric) > 0 else reach / (2 * score.value or 1)
    shown = f"{amount(metric, reach)} {unit(metric)}"
    if any(finding.kind == NO_TEST for finding in results.findings):
        headline = "No"
    elif size > WIDE:
        headline = f"No, it could be off by {shown}"
    elif doubts:
        headline = "With care"
    else:
        headline = f"{'Yes' if size <= NARROW else 'Only roughly'}, to within about {shown}"
    clean = "The test rows chose nothing, and no leak or shift was found that would move it."
    more = "More rows" if results.folds else "More test rows"
    remedy = "--folds 5" if results.folds_would_help else more
    advice = [f"Its interval is wide. {remedy} would narrow it."] * (size > NARROW)
    return Answer(
        "Can the score be trusted?",
        headline,
        [*advice, *(doubts or [clean]), *verdict.on_repeats(results)],
    )


def _next(results: Results) -> Answer:
    # Overlap that leaves the score where it was needs no action.
    findings = [f for f in results.findings if f.clouds_the_score or f.kind != "overlap"]
    steps = [
        finding.next_step if finding.clouds_the_score else str(finding)
        for finding in findings[:MAX_STEPS]
    ]
    if len(findings) > MAX_STEPS:
        steps.append(f"{len(findings) - MAX_STEPS} more are under Findings and notices.")
    headline, using = "Put the model to work", "Label new rows with topwork predict."
    if results.against and results.against.decision != "replace":
        headline, using = "Stay with the old model", "Try again with more rows, or other methods."
    return Answer(
        "What should we do next?",
        "Look into the findings" if steps else headline,
        [*(steps or [using]), *verdict.on_more_rows(results)],
    )
