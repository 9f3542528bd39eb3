"""Prediction with the backbones in int8 on ONNX Runtime, once it is seen to agree with fp32."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from topwork.finetune.backbones.base import Backbone
from topwork.finetune.backbones.tensors import to_device
from topwork.finetune.core import hub
from topwork.finetune.core.atomic import drafted
from topwork.finetune.core.errors import InputError
from topwork.finetune.core.events import stage, tracked
from topwork.finetune.data import synthetic
from topwork.finetune.data.examples import Modality
from topwork.finetune.data.streams import Stream
from topwork.finetune.encoding.inputs import Batch
from topwork.finetune.encoding.rows import RowPreprocessor
from topwork.finetune.models import graphs
from topwork.finetune.models.network import Encoders, Network
from topwork.finetune.models.pipeline import Pipeline

ROWS_CHECKED, ROWS_CHECKED_AT_ONCE = 1_000, 250
MIN_ROWS_TO_CHECK = 100
"""A Python caller's first few rows say too little, so the check waits for a call with more."""

Disagreement = Callable[[Tensor, Tensor], str | None]
"""From the exact outputs and the rough ones, how they differ, if it is by too much."""


@dataclass(frozen=True)
class Int8Pipeline(Pipeline):
    exact: Pipeline
    disagreement: Disagreement
    _has_passed: list[bool] = field(default_factory=list)

    @classmethod
    def of(cls, plain: Pipeline, digest: str, disagreement: Disagreement) -> Pipeline:
        """A model with no backbone has nothing to quantise."""
        exact = replace(plain, hardware=replace(plain.hardware, precision="fp32"))
        if not (encoders := plain.network.encoder):
            return exact
        parts = {
            modality: _Quantised(backbone, _session(backbone, modality, plain, digest))
            for modality, backbone in encoders.backbones.items()
        }
        network = Network(Encoders(parts), plain.network.head).eval()
        return cls(
            plain.roles,
            plain.preprocessor,
            network,
            plain.hardware,
            plain.width,
            exact,
            disagreement,
        )

    def check(self, stream: Stream) -> None:
        if self._has_passed:
            return
        runs = stream.in_slices(ROWS_CHECKED_AT_ONCE)
        count, pairs = -(-min(stream.rows, ROWS_CHECKED) // ROWS_CHECKED_AT_ONCE), []
        for _, run in zip(tracked("checking int8", range(count)), runs, strict=False):
            encoded = self.encode(self.select(run))
            rows = encoded.selected.readable
            pairs.append([each.run(encoded).values[rows] for each in (self.exact, self)])
        if not sum(len(exact) for exact, _ in pairs):
            return
        exact, rough = map(torch.cat, zip(*pairs, strict=True))
        if reason := self.disagreement(exact, rough):
            raise InputError(
                f"int8 is refused for this model: on the first {len(exact):,} rows, {reason}. "
                "Leave out --precision."
            )
        self._has_passed.append(True)


class _Quantised(nn.Module):
    def __init__(self, backbone: Backbone, session: graphs.Session) -> None:
        super().__init__()
        self._arguments, self._pooled, self._session = backbone.arguments, backbone.pooled, session

    def forward(self, batch: Batch) -> Tensor:
        return self._pooled(self._session(self._arguments(batch)), batch)


class _States(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, **arguments: Tensor) -> Tensor:
        return self.backbone.states(**arguments)


def _session(
    backbone: Backbone, modality: Modality, plain: Pipeline, digest: str
) -> graphs.Session:
    """Tracing takes seconds, so the graph is kept for next time where it can be."""
    libraries = [version(name) for name in ("topwork", "torch", "transformers", "onnxruntime")]
    key = repr([digest, modality, backbone.intermediate_blocks, libraries, graphs.overflows()])
    kept = hub.assets("int8", f"{hashlib.sha256(key.encode()).hexdigest()}.onnx")
    if digest and (session := graphs.Session.if_whole(kept)):
        return session
    assert isinstance(plain.preprocessor, RowPreprocessor)
    cells = synthetic.cells(modality, plain.roles.modalities[modality], 2)
    inputs = plain.preprocessor.parts[modality].encode(cells)
    batch = to_device(inputs.batch(np.arange(2)), plain.hardware.device)
    with stage("quantising", 1), tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "backbone.onnx")
        graphs.trace(_States(backbone), backbone.arguments(batch), "states", path)
        graphs.quantise(path)
        if digest:
            _keep(path, kept)
        return graphs.Session(path)


def _keep(made: Path, kept: Path) -> None:
    with suppress(OSError):  # The cache may be read-only, or full.
        kept.parent.mkdir(parents=True, exist_ok=True)
        with drafted(kept) as draft:
            shutil.copyfile(made, draft)
