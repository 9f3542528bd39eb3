"""Let the nearest training rows vote, with k and the distance chosen on validation rows."""

from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from topwork.finetune.backbones.tensors import Matrix, Sparse, squared_norms
from topwork.finetune.core.budget import UNLIMITED, Budget, now
from topwork.finetune.core.events import tracked
from topwork.finetune.encoding.inputs import Settings
from topwork.finetune.models.network import Head, Network
from topwork.finetune.tasks import Targets, Task
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted, Search

NEIGHBOURS = (1, 3, 5, 10, 20, 30, 50, 100)
DISTANCES = ("cosine", "euclidean")
MAX_NUMBERS_AT_ONCE = 2**22
TYPES = (torch.int64, torch.bool, torch.float32)


class Neighbours(Head):
    """Holds the training rows' features and targets."""

    targets: Tensor
    weights: Tensor

    def __init__(self, task: Task, rows: Matrix, targets: Targets, k: int, distance: str) -> None:
        super().__init__()
        self.task, self.k, self.distance, self.width = task, k, distance, rows.shape[1]
        self.register_buffer("targets", targets.values)
        self.register_buffer("weights", targets.weights)
        parts = {"values": rows} if isinstance(rows, Tensor) else rows._asdict()
        for name in "columns", "values", "offsets":
            self.register_buffer(name, parts.get(name))

    @property
    def settings(self) -> Settings:
        return {
            "k": self.k,
            "distance": self.distance,
            "shape": [len(self.targets), self.width],
            "targets": {"shape": list(self.targets.shape), "type": TYPES.index(self.targets.dtype)},
            "nonzeros": None if self.columns is None else len(self.get_buffer("values")),
        }

    @cached_property
    def _stored(self) -> tuple[Matrix, Tensor]:
        values = self.get_buffer("values")
        rows: Matrix
        if self.columns is None:
            # In fp32, rounding that depends on the batch could change which rows are nearest.
            rows = values if values.is_mps else values.double()
        else:
            rows = Sparse(
                self.get_buffer("columns"), values, self.get_buffer("offsets"), self.width
            )
        return rows, squared_norms(rows)

    def forward(self, features: Matrix) -> Tensor:
        return self.vote(*self.nearest(features, self.k, self.distance))

    def nearest(
        self, features: Matrix, k: int, distance: str, budget: Budget = UNLIMITED
    ) -> tuple[Tensor, Tensor]:
        """The distances and places of each row's k nearest stored rows, nearest first."""
        stored, stored_norms = self._stored
        found, began = [], now()
        step = max(16, MAX_NUMBERS_AT_ONCE // max(stored.shape))
        for start in range(0, features.shape[0], step):
            pace = (now() - began) / (start + 4 * step)  # The first rows are the slowest.
            budget.check(pace * (features.shape[0] - start))
            rows = _dense_rows(features, start, start + step).to(stored_norms.dtype)
            products = (stored @ rows.T.contiguous()).T
            norms = squared_norms(rows)[:, None]
            if distance == "cosine":
                distances = 1 - products / (norms * stored_norms).sqrt().clamp(min=1e-12)
            else:
                # A root would magnify the rounding in a row's distance from its own copy.
                lengths = (norms + stored_norms) * (1 - 32 * torch.finfo(norms.dtype).eps)
                distances = (lengths - 2 * products).clamp(min=0).sqrt()
            found.append(distances.float().topk(k, largest=False))
        return torch.cat([each.values for each in found]), torch.cat(
            [each.indices for each in found]
        )

    def vote(self, distances: Tensor, places: Tensor) -> Tensor:
        """Nearer rows count for more."""
        weights = self.weights[places] / (distances + 1e-3)
        weights /= weights.sum(1, keepdim=True)
        return self.task.outputs_near(self.task.blended(self.targets[places], weights))


def build(task: Task, settings: Settings) -> Head:
    (count, width), nonzeros = settings["shape"], settings["nonzeros"]
    rows: Matrix
    if nonzeros is None:
        rows = torch.empty(count, width)
    else:
        columns, offsets = torch.empty(nonzeros).long(), torch.empty(count + 1).long()
        rows = Sparse(columns, torch.empty(nonzeros), offsets, width)
    targets = torch.empty(settings["targets"]["shape"], dtype=TYPES[settings["targets"]["type"]])
    return Neighbours(
        task, rows, Targets(targets, torch.empty(count)), settings["k"], settings["distance"]
    )


def fit(context: FitContext) -> Fitted:
    split = context.split
    preprocessor, inputs = context.features.raw(split)
    data = context.data(inputs)
    train, validation = data.matrices(context.hardware)
    head = Neighbours(context.task, train, data.training, 1, DISTANCES[0])
    head.to(context.hardware.device)
    rows = len(split.train)
    options = [min(k, rows) for k in context.candidates("k", [k for k in NEIGHBOURS if k <= rows])]
    nearest = {
        distance: head.nearest(validation, max(options), distance, context.budget)
        for distance in tracked("searching", context.candidates("distance", DISTANCES))
    }
    search = Search()
    for k, (distance, (distances, places)) in product(options, nearest.items()):
        tried = head.vote(distances[:, :k], places[:, :k]).cpu()
        if search.add({"k": k, "distance": distance}, data.validation_score(tried)):
            head.k, head.distance, outputs = k, distance, tried
    return Fitted(preprocessor, Network(None, head), outputs, search)


def _dense_rows(features: Matrix, start: int, stop: int) -> Tensor:
    if isinstance(features, Tensor):
        return features[start:stop]
    offsets = features.offsets[start : stop + 1]
    held = slice(offsets[0], offsets[-1])
    some = Sparse(
        features.columns[held], features.values[held], offsets - offsets[0], features.width
    )
    return some.to_dense()
