"""How long a row takes on this machine, measured on a few of them."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.errors import Diverged
from topwork.finetune.core.events import without_notices
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Split
from topwork.finetune.encoding.pixels import ImagePreprocessor
from topwork.finetune.features.dataset import Dataset
from topwork.finetune.features.features import Features
from topwork.finetune.models.inference import batch_tokens, outputs_of

TEXTS, IMAGES = 512, 32
BATCHES_TIMED = 2


class Pace(NamedTuple):
    seconds: float
    """To encode a row and pass it through the frozen backbones."""
    image_side: int | None


class Profiler:
    def __init__(self, data: Dataset, recipe: Recipe, hardware: Hardware) -> None:
        count = IMAGES if "image" in data.roles.modalities else TEXTS
        rows = np.random.default_rng(0).permutation(data.split.train)[:count]
        self._sample, self._hardware = data.examples.take(rows), hardware
        self._split = Split(np.arange(len(rows)), rows[:0], rows[:0])
        self._features = Features(self._sample, data.roles, recipe, hardware)

    def raw(self) -> float:
        """The seconds that it takes to encode a row for the baselines."""
        preprocessor = self._features.raw(self._split).preprocessor
        seconds = _timed(lambda: preprocessor.encode(self._sample.table))
        return seconds / len(self._sample)

    def backbones(self, recipe: Recipe) -> Pace:
        with without_notices():
            encoders, preprocessor, inputs = self._features.under(
                recipe, self._hardware
            ).pretrained(self._split)
        sizes, hardware = inputs.sizes, self._hardware
        # Rows of the usual size need little padding, as in the batches of a whole data set.
        count = max(1, int(BATCHES_TIMED * batch_tokens(hardware) / sizes.mean()))
        usual = np.argsort(abs(sizes - sizes.mean()))[: max(1, len(sizes) // 4)]
        rows = np.resize(usual, count)
        passing = min(
            _timed(lambda: outputs_of(encoders, inputs, rows, hardware)) for _ in range(3)
        )
        encoding = _timed(lambda: preprocessor.encode(self._sample.table))
        pixels = preprocessor.parts.get("image")
        return Pace(
            float(passing * sizes.mean() / sizes[rows].sum() + encoding / len(sizes)),
            pixels.side if isinstance(pixels, ImagePreprocessor) else None,
        )


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    with suppress(Diverged):  # The method that meets it will try again in fp32, or report it.
        work()
    return time.perf_counter() - started
