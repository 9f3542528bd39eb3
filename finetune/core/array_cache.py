"""Room for a large array: in memory, or in a temporary file."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable

import numpy as np

MAX_BYTES_IN_MEMORY = 2**27


def allocate(shape: tuple[int, ...], dtype: type) -> Callable[[], np.ndarray] | None:
    """A function that opens an array of zeros, or None if there is no room for one."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MAX_BYTES_IN_MEMORY:
        whole: np.ndarray = np.zeros(shape, dtype)
        return lambda: whole
    if size > shutil.disk_usage(tempfile.gettempdir()).free // 2:
        return None
    file = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the function.
    file.truncate(size)

    def opened() -> np.ndarray:
        """A mapping that stayed open would count every page ever used as this process's memory."""
        return np.asarray(np.memmap(file, dtype, shape=shape))

    weakref.finalize(opened, file.close)
    return opened
