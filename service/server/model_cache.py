"""The models of online prediction. Past a memory limit, the one used longest ago is dropped."""

import asyncio
import gc
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.core.errors import InputError
from topwork.finetune.models.model import Model
from topwork.service import loading
from topwork.service.server.batching import warm_up

Key = tuple[str, str | None]
"""A model's name, and its method unless that is the best."""
MEMORY_OVER_FILES = 1.5
"""A backbone has a second copy in half precision."""


class ModelCache:
    def __init__(self, find: Callable[..., Path], hardware: Hardware, most_bytes: float) -> None:
        self._find, self.hardware, self._most_bytes = find, hardware, most_bytes
        self._folders: dict[Key, Path] = {}
        self._models: OrderedDict[Path, tuple[Model, float]] = OrderedDict()
        self._loading = asyncio.Lock()

    @property
    def bytes(self) -> float:
        return sum(size for _, size in list(self._models.values()))

    async def get(self, key: Key) -> Model:
        if key in self._folders and not self._folders[key].is_dir():  # Its job has been deleted.
            self._models.pop(self._folders.pop(key), None)
        if key not in self._folders:
            self._folders[key] = await asyncio.to_thread(self._find, *key)
        folder = self._folders[key]
        if folder not in self._models:
            async with self._loading:
                if folder not in self._models:
                    size = self._make_room_for(folder)
                    self._models[folder] = await asyncio.to_thread(self._load, folder), size
        self._models.move_to_end(folder)
        return self._models[folder][0]

    def _make_room_for(self, folder: Path) -> float:
        size = MEMORY_OVER_FILES * sum(file.stat().st_size for file in folder.rglob("*.*"))
        if size > self._most_bytes:
            raise InputError(
                f"This model needs {size / 2**30:.2g} GiB, which is over the server's --model-gib. "
                "Raise that, or use a batch job."
            )
        if self.bytes + size > self._most_bytes:
            while self.bytes + size > self._most_bytes:
                self._models.popitem(last=False)
            gc.unfreeze()
            gc.collect()  # A network is in reference cycles.
        return size

    def _load(self, folder: Path) -> Model:
        warm_up(model := loading.load_on(folder, self.hardware))
        gc.freeze()  # Sweeping the libraries' objects would now and then stall every request.
        return model
