"""One run, from its split rows to its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from topwork.finetune import team
from topwork.finetune.core.errors import NothingTrained
from topwork.finetune.training.context import FitContext
from topwork.service import run_folder
from topwork.service.evaluation.comparison import Comparison
from topwork.service.experiment import planning, scheduler, tracking
from topwork.service.experiment.experiment import Experiment
from topwork.service.experiment.journal import Journal, begin, identity_of
from topwork.service.experiment.planning import Prepared
from topwork.service.experiment.refit import refit
from topwork.service.experiment.scoring import results_of
from topwork.service.experiment.training import train_methods
from topwork.service.registry import METHODS
from topwork.service.report import writing
from topwork.service.results import Failed, Setup


def run(experiment: Experiment, notices: list[str], *, overwrite: bool) -> None:
    """Plan, train, select, score and write."""
    with _unfinished(experiment, overwrite) as (journal, saved):
        if journal.is_finished:
            return
        with team.of(experiment.recipe.devices, experiment.hardware):
            prepared = planning.set_up(experiment, saved)
            journal.keep_setup(prepared.setup)
            with tracking.logging_to(experiment.recipe, experiment.folder, is_resumed=bool(saved)):
                comparison = _train(prepared, journal)
                refitted = refit(comparison, comparison.best, journal)
                results = results_of(
                    experiment, prepared, comparison, refitted, journal.out, notices
                )
                writing.finish(journal.out, results)


@contextmanager
def _unfinished(experiment: Experiment, overwrite: bool) -> Iterator[tuple[Journal, Setup | None]]:
    """A draft, which becomes the run folder once it is whole, and the plan of a stopped try."""
    with run_folder.drafting(experiment.folder, overwrite=overwrite) as draft:
        identity = identity_of(experiment.dataset, experiment.recipe, experiment.hardware)
        yield Journal(draft), begin(draft, identity, overwrite=overwrite)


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
