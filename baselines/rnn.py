"""A small recurrent network from random weights, over the tokens that the backbone would read."""

import numpy as np
import torch
from torch import Tensor, nn

from topwork.finetune.backbones.pooling import Pooling
from topwork.finetune.encoding.inputs import Settings, offsets_of, spans
from topwork.finetune.encoding.packing import PackedBatch
from topwork.finetune.models.network import Head, Network
from topwork.finetune.tasks import Task
from topwork.finetune.training.context import FitContext
from topwork.finetune.training.fitted import Fitted
from topwork.finetune.training.loop import train
from topwork.finetune.training.schedule import Schedule

WIDTH, DROPOUT, EMBEDDING_SPREAD = 128, 0.3, 0.1
POOLING = Pooling(("mean", "max"))
LEARNING_RATE, BATCH_SIZE, MIN_STEPS, MIN_EPOCHS = 5e-3, 32, 600, (4, 30)


class Recurrent(Head):
    vocabulary: Tensor
    """The sorted ids of the tokens that recur in training. All others share an embedding."""

    def __init__(self, tokens: int, sides: int, outputs: int) -> None:
        super().__init__(tokens=tokens, sides=sides)
        self.register_buffer("vocabulary", torch.zeros(tokens, dtype=torch.long))
        self.embedding, self.dropout = nn.Embedding(tokens + 1, WIDTH), nn.Dropout(DROPOUT)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.output = nn.Linear(sides**2 * len(POOLING.modes) * WIDTH, outputs)
        nn.init.normal_(self.embedding.weight, std=EMBEDDING_SPREAD)

    def forward(self, lines: PackedBatch) -> Tensor:
        places = torch.searchsorted(self.vocabulary, lines.ids)
        places = places.where(torch.isin(lines.ids, self.vocabulary), len(self.vocabulary))
        # It reads forwards only, so the padding at a line's end changes no token's state.
        states, _ = self.gru(self.dropout(self.embedding(places)))
        first, *others = POOLING.of_lines(states, lines).view(lines.rows, lines.sides, -1).unbind(1)
        paired = [part for each in others for part in (each, (first - each).abs(), first * each)]
        outputs: Tensor = self.output(self.dropout(torch.cat([first, *paired], dim=1)))
        return outputs


def build(task: Task, settings: Settings) -> Head:
    return Recurrent(outputs=task.width, **settings)


def fit(context: FitContext) -> Fitted:
    preprocessor, inputs = context.features.tokens()
    data, rows = context.data(inputs), context.split.train
    ids, counts = np.unique_counts(
        inputs.ids[spans(offsets_of(inputs.sizes)[rows], inputs.sizes[rows])]
    )
    head = Recurrent(int((counts > 1).sum()), inputs.sides, context.task.width)
    head.vocabulary.copy_(torch.from_numpy(ids[counts > 1]))
    head.output.bias.detach().copy_(data.constant_output())
    network = Network(None, head).to(context.hardware.device)
    schedule = Schedule.planned(
        context.recipe,
        len(rows),
        batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        steps=MIN_STEPS,
        epochs=MIN_EPOCHS,
    )
    history, outputs = train(network, data, schedule, context)
    return Fitted(preprocessor, network, outputs, history=history)
