"""The answers of `embed`: what a model's backbones make of each row, or a pretrained one's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from topwork.finetune import hub, made_up, model_folder
from topwork.finetune.data import roles as column_roles
from topwork.finetune.encoding.inputs import offsets_of
from topwork.finetune.encoding.rows import RowPreprocessor
from topwork.finetune.errors import InputError
from topwork.finetune.examples import Examples, Roles, Split
from topwork.finetune.features import Features
from topwork.finetune.hardware import Hardware
from topwork.finetune.int8 import Int8Pipeline
from topwork.finetune.model import Model
from topwork.finetune.network import Encoders, Head, Network
from topwork.finetune.pipeline import Outputs, Pipeline
from topwork.finetune.recipe import Recipe
from topwork.finetune.training.inference import outputs_of
from topwork.service.batch.job import Work

LEAST_COSINE = 0.98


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
    return _work(roles, preprocessor, encoders, model.hardware, model.digest)


def by_backbone(name: str, head: Examples, inputs: Sequence[str], hardware: Hardware) -> Work:
    """`head` is the first rows, which show what the columns are."""
    roles = column_roles.for_a_backbone(head, inputs)
    (modality,) = roles.modalities
    # Made-up rows, so that how the rows are read does not depend on which come first.
    sample = Examples.of(head.name, made_up.cells(modality, list(roles.inputs), 2))
    features = Features(sample, roles, Recipe(backbone=name), replace(hardware, precision="fp32"))
    encoders, preprocessor, _ = features.pretrained(Split(*[np.arange(2)] * 3))
    files = model_folder.checksums(hub.fetch(features.shelf.names[modality], weights=True))
    return _work(roles, preprocessor, encoders, hardware, repr((name, files, len(roles.inputs))))


def _work(
    roles: Roles, preprocessor: RowPreprocessor, encoders: Encoders, hardware: Hardware, digest: str
) -> Work:
    cells = (made_up.cells(modality, names, 1) for modality, names in roles.modalities.items())
    row = pa.table({name: table[name] for table in cells for name in table.column_names})
    network = Network(encoders, Unchanged())
    width = outputs_of(network, preprocessor.encode(row, hardware), np.arange(1), hardware).shape[1]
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
    cosine = torch.mean(functional.cosine_similarity(exact, rough)).item()
    if cosine < LEAST_COSINE:
        return (
            f"its embeddings have a mean cosine of {cosine:.3f} with fp32's, under {LEAST_COSINE}"
        )
    return None
