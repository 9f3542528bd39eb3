from pathlib import Path

import numpy as np
import pytest
import torch

from topwork.finetune.backbones.hardware import Hardware
from topwork.finetune.backbones.tensor_cache import TensorCache
from topwork.finetune.core import array_cache

MEMORY_USE = Path("/proc/self/statm")


@pytest.mark.skipif(not MEMORY_USE.exists(), reason="only Linux has /proc/self/statm")
def test_a_cache_on_disk_does_not_stay_in_memory():
    def resident_pages():
        return int(MEMORY_USE.read_text().split()[1])

    rows, page = 2 * array_cache.MAX_BYTES_IN_MEMORY // 4096, torch.ones(1024)
    cache = TensorCache.allocate((rows, 1024), Hardware.choose("cpu"))
    before = resident_pages()
    for some in torch.arange(rows).split(512):
        cache[some] = some[:, None] * page
    assert cache[np.array([rows - 1, 7])].mean(1).tolist() == [rows - 1, 7]
    assert resident_pages() - before < rows / 4
