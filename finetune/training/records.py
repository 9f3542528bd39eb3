"""Tensors and plain values in one safetensors file, for work that may have to go on later."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from topwork.finetune.core.atomic import drafted


class Record(NamedTuple):
    tensors: Mapping[str, Tensor]
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if it is missing or damaged: the work is then done again."""
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return cls(tensors, json.loads(file.metadata()["values"]))
        return None

    def write(self, path: Path) -> None:
        tensors = {name: each.detach().cpu().contiguous() for name, each in self.tensors.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafted(path) as draft:
            save_file(tensors, draft, {"values": json.dumps(self.values)})
