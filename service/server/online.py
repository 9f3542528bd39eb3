"""Online prediction. Requests that arrive while a model computes share its next batch."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import length_hint
from typing import NamedTuple

import torch

from topwork.finetune.models.model import Model
from topwork.service.server import batching
from topwork.service.server.batching import Answers, PredictRequest, Row
from topwork.service.server.jobs import HTTPError
from topwork.service.server.model_cache import Key, ModelCache
from topwork.service.server.settings import MAX_WAITING_CHARACTERS, MAX_WAITING_ROWS

MAX_BATCH_ROWS = 256
MAX_LANES, MIN_REQUESTS_A_LANE = 4, 6
"""Cores gain little by sharing a small batch, so a CPU runs its parts side by side."""
SHARE_TO_LINGER, MAX_SECONDS_TO_LINGER = 1 / 2, 0.03


class Request(NamedTuple):
    model: Model
    question: PredictRequest
    answers: asyncio.Future[Answers]


class Online:
    def __init__(self, models: ModelCache) -> None:
        self.models, self._cores = models, torch.get_num_threads()
        self._lanes = min(self._cores, MAX_LANES) if models.hardware.device.type == "cpu" else 1
        self._threads = ThreadPoolExecutor(self._lanes)
        self._queue: list[Request] = []
        self._batcher: asyncio.Task[None] | None = None
        self.waiting_rows = self._waiting_characters = self._waiting = self._most_waiting = 0

    async def predict(self, key: Key, rows: Sequence[Row], *, probabilities: bool) -> Answers:
        characters = sum(length_hint(cell) for row in rows for cell in row.values())
        if (
            self.waiting_rows + len(rows) > MAX_WAITING_ROWS
            or self._waiting_characters + characters > MAX_WAITING_CHARACTERS
        ):
            raise HTTPError(
                429, "Too many rows are waiting to be predicted. Try again in a moment."
            )
        self._count(1, len(rows), characters)
        try:
            model = await self.models.get(key)
            question = PredictRequest.to(model, rows, probabilities=probabilities)
            self._queue.append(request := Request(model, question, asyncio.Future()))
            if not self._batcher or self._batcher.done():
                self._batcher = asyncio.create_task(self._empty_the_queue())
            return await request.answers
        finally:
            self._count(-1, -len(rows), -characters)

    def _count(self, requests: int, rows: int, characters: int) -> None:
        self._waiting += requests
        self._most_waiting = max(self._most_waiting, self._waiting)
        self.waiting_rows += rows
        self._waiting_characters += characters

    async def _empty_the_queue(self) -> None:
        while self._queue:
            batch, started, self._most_waiting = self._next_batch(), time.monotonic(), self._waiting
            lanes = max(1, min(self._lanes, len(batch) // MIN_REQUESTS_A_LANE))
            threads = self._cores // lanes
            await asyncio.gather(*(self._serve(batch[n::lanes], threads) for n in range(lanes)))
            await self._linger(SHARE_TO_LINGER * (time.monotonic() - started))

    async def _linger(self, seconds: float) -> None:
        """Those who were just answered tend to ask again, and a fuller batch costs less a row."""
        end, expected = time.monotonic() + min(seconds, MAX_SECONDS_TO_LINGER), self._most_waiting
        while expected > max(1, len(self._queue)) and time.monotonic() < end:
            await asyncio.sleep(0.001)

    def _next_batch(self) -> list[Request]:
        """The oldest request, and others for its model."""
        model, rows, batch, rest = self._queue[0].model, 0, [], []
        for request in self._queue:
            if request.model is model and rows < MAX_BATCH_ROWS:
                batch.append(request)
                rows += len(request.question.rows)
            else:
                rest.append(request)
        self._queue = rest
        return batch

    async def _serve(self, batch: list[Request], threads: int) -> None:
        def compute() -> list[Answers | Exception]:
            torch.set_num_threads(threads)
            return batching.answer(batch[0].model, [request.question for request in batch])

        try:
            answers = await asyncio.wrap_future(self._threads.submit(compute))
        except Exception as error:  # noqa: BLE001 - It is its requests' failure.
            answers = [error] * len(batch)
        for request, answer in zip(batch, answers, strict=True):
            if request.answers.cancelled():
                continue
            if isinstance(answer, Exception):
                request.answers.set_exception(answer)
            else:
                request.answers.set_result(answer)
