"""The answers of `embed`: what a model's backbones make of each row, or a pretrained one's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from torch import Tensor
from torch.nn import functional

from topwork.finetune import backbones
from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.errors import InputError
from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data import synthetic
from topwork.finetune.data.examples import Examples, Roles, Split
from topwork.finetune.data.schema import roles as column_roles
from topwork.finetune.encoding.inputs import offsets_of
from topwork.finetune.encoding.rows import RowPreprocessor
from topwork.finetune.features.features import Features
from topwork.finetune.models import model_folder
from topwork.finetune.models.inference import outputs_of
from topwork.finetune.models.int8 import Int8Pipeline
from topwork.finetune.models.model import Model
from topwork.finetune.models.network import Encoders, Head, Network
from topwork.finetune.models.pipeline import Outputs, Pipeline
from topwork.service.batch.job import Work

MIN_COSINE = 0.98


class Unchanged(Head):
    def forward(self, features: Tensor) -> Tensor:
        return features


def by_model(model: Model) -> Work:
    if not (encoders := model.network.encoder):
        raise InputError(
            f"{model.method} has no backbone, so it has no embeddings. Give a model that has, "
            "such as models/probe in a run folder, or a backbone's name."
        )
    own = {name: kind for name, kind in model.roles.inputs.items() if kind in encoders.backbones}
    roles = replace(model.roles, inputs=own)
    parts = {modality: model.preprocessor.parts[modality] for modality in roles.modalities}
    preprocessor = RowPreprocessor(parts, roles.modalities)
    plain = {name: each.with_intermediates(()) for name, each in encoders.backbones.items()}
    return _work(roles, preprocessor, Encoders(plain), model.hardware, model.digest)


def by_backbone(name: str, head: Examples, inputs: Sequence[str], hardware: Hardware) -> Work:
    """`head` is the first rows, which show what the columns are."""
    roles = column_roles.for_a_backbone(head, inputs)
    (modality,) = roles.modalities
    # Made-up rows, so that how the rows are read does not depend on which come first.
    sample = Examples.of(head.name, synthetic.cells(modality, list(roles.inputs), 2))
    features = Features(sample, roles, Recipe(backbone=name), replace(hardware, precision="fp32"))
    encoders, preprocessor, _ = features.pretrained(Split(*[np.arange(2)] * 3))
    folder = backbones.fetch(features.backbones.names[modality], weights=True)
    files = model_folder.checksums(folder)
    return _work(roles, preprocessor, encoders, hardware, repr((name, files, len(roles.inputs))))


def _work(
    roles: Roles, preprocessor: RowPreprocessor, encoders: Encoders, hardware: Hardware, digest: str
) -> Work:
    cells = (synthetic.cells(modality, names, 1) for modality, names in roles.modalities.items())
    row = pa.table({name: table[name] for table in cells for name in table.column_names})
    network = Network(encoders, Unchanged())
    width = outputs_of(network, preprocessor.encode(row), np.arange(1), hardware).shape[1]
    pipeline = Pipeline(roles, preprocessor, network, hardware, width)
    if hardware.precision == "int8":
        pipeline = Int8Pipeline.of(pipeline, digest, _disagreement)
    return Work("embedding", pipeline, _answer, ("embed", digest))


def _answer(outputs: Outputs) -> pa.Table:
    rows, width = outputs.values.shape
    offsets = offsets_of(np.full(rows, width)).astype(np.int32)
    vectors = pa.ListArray.from_arrays(offsets, outputs.values.numpy().ravel())
    return outputs.tabulated({"embedding": vectors})


def _disagreement(exact: Tensor, rough: Tensor) -> str | None:
    cosine = functional.cosine_similarity(exact, rough).mean().item()
    if cosine < MIN_COSINE:
        return f"its embeddings have a mean cosine of {cosine:.3f} with fp32's, under {MIN_COSINE}"
    return None
