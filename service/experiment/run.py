"""One run, from its split rows to its results."""

from dataclasses import replace
from pathlib import Path

from topwork.finetune.core.errors import NothingTrained
from topwork.finetune.training.context import FitContext
from topwork.service.evaluation.comparison import Comparison
from topwork.service.experiment import planning, scheduler, scoring
from topwork.service.experiment.experiment import Experiment
from topwork.service.experiment.journal import Journal
from topwork.service.experiment.planning import Prepared
from topwork.service.experiment.refit import refit
from topwork.service.experiment.tracking import tracked
from topwork.service.experiment.training import train_methods
from topwork.service.registry import METHODS
from topwork.service.results import Failed, Results, Setup


def run(experiment: Experiment, draft: Path, saved: Setup | None, notices: list[str]) -> Results:
    """Plan, train, select, refit and score. `saved` is the plan of a run that was stopped."""
    journal = Journal(draft)
    prepared = planning.prepare(experiment, saved)
    journal.keep_setup(prepared.setup)
    with tracked(experiment.recipe, experiment.folder, is_resumed=bool(saved)):
        comparison = _train(prepared, journal)
        refitted = refit(comparison, comparison.best, journal) if experiment.recipe.refit else None
        return scoring.results_of(experiment, prepared, comparison, refitted, draft, notices)


def _train(prepared: Prepared, journal: Journal) -> Comparison:
    """Within the methods' share of the time. At least one must give a model."""
    context: FitContext = prepared.context
    share = context.budget.within(soft=scheduler.for_methods(context.recipe, context.budget.left))
    pace = prepared.setup.seconds_a_row
    comparison = train_methods(prepared.dataset, replace(context, budget=share), journal, pace)
    failed = {name: each for name, each in comparison.methods.items() if isinstance(each, Failed)}
    has_learnt = any(not METHODS[name].ignores_inputs for name in comparison.trained)
    if not has_learnt and any(each.out_of_time for each in failed.values()):
        raise planning.ran_out_of_time(context.recipe, context.budget)
    if not comparison.trained:
        reasons = (f"{name}: {each.error}" for name, each in failed.items())
        raise NothingTrained(f"No method gave a model. {'; '.join(reasons)}.")
    return replace(comparison, context=context)
