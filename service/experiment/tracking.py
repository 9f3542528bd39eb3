"""--track: each check of training, and the test scores, to one of Accelerate's trackers."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from topwork.finetune.core.errors import InputError
from topwork.finetune.core.events import Evaluated, Event, Finished, Started, listening
from topwork.finetune.core.recipe import Recipe
from topwork.service.run_folder import TRACKED


def check(recipe: Recipe) -> None:
    if recipe.track and not find_spec(recipe.track):
        raise InputError(f"--track {recipe.track} needs that package: pip install {recipe.track}")


@contextmanager
def logging_to(recipe: Recipe, run: Path, *, is_resumed: bool) -> Iterator[None]:
    if not recipe.track:
        yield
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    kind, method = LOGGER_TYPE_TO_CLASS[recipe.track], ""
    is_local = recipe.track == "tensorboard"
    if is_local and not is_resumed:  # Two runs' curves would be drawn as one.
        for events in (run / TRACKED).glob("events.out.tfevents.*"):
            events.unlink()
    tracker: Any = kind(TRACKED, run) if is_local else kind(run.resolve().name)

    def log(event: Event) -> None:
        nonlocal method
        if isinstance(event, Started):
            method = event.method.replace(",", "")
        elif isinstance(event, Evaluated | Finished):
            # Each method counts its own steps, and wandb drops a step that goes back.
            step = event.step if isinstance(event, Evaluated) and recipe.track != "wandb" else None
            tracker.log({f"{method}/{name}": each for name, each in event.figures.items()}, step)

    tracker.start()
    tracker.store_init_configuration({name: str(each) for name, each in recipe})
    try:
        with listening(log):
            yield
    finally:
        tracker.finish()
