"""Image cells, and the pictures that they hold."""

import base64
import hashlib
import io
import os
import struct
import zipfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import joblib
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import ExifTags, Image, UnidentifiedImageError

from topwork.finetune.core import sandbox
from topwork.finetune.core.errors import InputError, first_line
from topwork.finetune.data.cells import BINARY

Cell = dict[str, bytes | str | None]

IMAGE = pa.struct({"bytes": pa.large_binary(), "file": pa.binary(), "member": pa.string()})
"""An image's own bytes, or the file (and the member, in a zip) to read them from when needed.

The file's name is bytes, since not every name is valid Unicode.
"""
ENDINGS = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm")
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM")
"""Pillow knows more, but hands some of them to outside programs."""
MAX_FILE_BYTES = 2**29
THUMBNAIL_SIDE = 128
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""For each EXIF orientation."""
CORES = joblib.cpu_count()
DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,  # These four come of metadata that is damaged or mistyped.
    LookupError,
    ArithmeticError,
    struct.error,
    RuntimeError,  # An encrypted member of a zip.
    zipfile.BadZipFile,
    zlib.error,
    Image.DecompressionBombError,
)


class Unreadable(str):
    """Why an image could not be read."""


def holds_images(column: pa.ChunkedArray) -> bool:
    kind = column.type
    if kind == IMAGE:
        return True
    if pa.types.is_struct(kind):
        return "bytes" in kind.names and kind.field("bytes").type in BINARY
    if kind not in BINARY:
        return False
    # Some Parquet writers store text as bytes too.
    sample = as_cells(column.drop_null()[:20])
    return any(not isinstance(size, Unreadable) for size in map_files(longest_side, sample))


def as_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type == IMAGE:
        return column
    if not (pa.types.is_struct(column.type) or column.type in BINARY):
        raise InputError(f"A column of {column.type} cannot hold images. Give paths or bytes.")
    data = pc.struct_field(column, "bytes") if pa.types.is_struct(column.type) else column
    nothing = [pa.nulls(len(column), IMAGE.field(name).type) for name in ("file", "member")]
    fields = [data.cast(pa.large_binary()).combine_chunks(), *nothing]
    return pa.chunked_array([pa.StructArray.from_arrays(fields, fields=list(IMAGE))])


def are_absent(cells: pa.ChunkedArray) -> np.ndarray:
    no_bytes, no_file = (pc.struct_field(cells, name).is_null() for name in ("bytes", "file"))
    return np.asarray(pc.and_(no_bytes, no_file).to_numpy())


def cell_of(image: object) -> Cell:
    """A cell for an image that a Python caller holds: bytes, a path, pixels or a Pillow image."""
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str | os.PathLike):
        return {"file": os.fsencode(Path(image).absolute())}
    if getattr(image, "ndim", 0):
        image = _from_pixels(np.asarray(image))
    if isinstance(image, Image.Image):
        _as_seen(image).save(file := io.BytesIO(), "PNG", compress_level=0)
        image = file.getvalue()
    return {"bytes": image if isinstance(image, bytes) else None}


def is_one_image(pixels: np.ndarray) -> bool:
    shape = pixels.shape
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))


def _from_pixels(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8 or not is_one_image(pixels):
        raise InputError(
            "Pixels must be uint8, as [height, width] or [height, width, channels]. "
            f"These are {pixels.dtype}, {list(pixels.shape)}."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def map_files[T](function: Callable[[bytes], T], cells: pa.ChunkedArray) -> list[T | Unreadable]:
    """Apply a function to each image file's bytes, on every core."""

    def apply(cell: Cell | None) -> T | Unreadable:
        try:
            return function(_file_bytes(cell or {}, archives))
        except UnidentifiedImageError:
            return Unreadable("it is not an image in a known format")
        except DECODING_ERRORS as error:
            return Unreadable(first_line(error))

    def apply_to_run(start: int) -> list[T | Unreadable]:
        return [apply(cell) for cell in cells[start : start + run].to_pylist()]

    run = max(1, min(64, len(cells) // CORES))
    archives = _archives_of(cells)
    with ThreadPoolExecutor(CORES) as pool:
        return [each for done in pool.map(apply_to_run, range(0, len(cells), run)) for each in done]


def checksums(cells: pa.ChunkedArray) -> list[object]:
    """Of the files' contents. A zip has its members' already."""
    archives, members = _archives_of(cells), pc.struct_field(cells, "member")
    if len(archives) == 1 and not members.null_count:
        (archive,) = archives.values()
        with suppress(KeyError):
            found = map(archive.getinfo, members.to_pylist())
            return [(each.CRC, each.file_size) for each in found]
    return list(map_files(lambda file: hashlib.sha256(file).digest(), cells))


def longest_side(file: bytes) -> int:
    return max(Image.open(io.BytesIO(file), formats=FORMATS).size)


def decode(file: bytes, side: int) -> np.ndarray:
    """The whole picture, stretched to a square of RGB bytes."""
    image = Image.open(io.BytesIO(file), formats=FORMATS)
    # A JPEG decodes much faster at a fraction of its size. Twice the side keeps the detail.
    image.draft(None, (2 * side, 2 * side))
    return np.asarray(_as_seen(image).resize((side, side), Image.Resampling.BICUBIC))


def thumbnail(file: bytes) -> str:
    """A small JPEG file in base64."""
    Image.fromarray(decode(file, THUMBNAIL_SIDE)).save(jpeg := io.BytesIO(), "JPEG")
    return base64.b64encode(jpeg.getvalue()).decode()


def _as_seen(image: Image.Image) -> Image.Image:
    """What a viewer would show on a white page."""
    image = _upright(image)
    if image.mode.startswith("I") or image.mode == "F":
        levels = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        image = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Not ImageOps.exif_transpose: it writes all the tags again, and fails on a mistyped one."""
    image.load()  # A TIFF turns itself as it loads.
    with suppress(*DECODING_ERRORS):
        return image.transpose(TRANSPOSITIONS[image.getexif()[ExifTags.Base.Orientation]])
    return image


def _archives_of(cells: pa.ChunkedArray) -> dict[bytes, zipfile.ZipFile]:
    zipped = pc.struct_field(cells, "file").filter(pc.struct_field(cells, "member").is_valid())
    paths = {name: Path(os.fsdecode(name)) for name in zipped.unique().to_pylist()}
    allowed = {name: path for name, path in paths.items() if sandbox.allows(path)}
    return {name: _opened(path, path.stat().st_mtime_ns) for name, path in allowed.items()}


@lru_cache(maxsize=2)
def _opened(archive: Path, changed_at: int) -> zipfile.ZipFile:
    """Its list of members takes as long to read as there are members, so it is not read again."""
    return zipfile.ZipFile(archive)


def _file_bytes(cell: Cell, archives: dict[bytes, zipfile.ZipFile]) -> bytes:
    data, file, member = cell.get("bytes"), cell.get("file"), cell.get("member")
    if isinstance(file, bytes):
        path = Path(os.fsdecode(file))
        if not (file in archives or sandbox.allows(path)):
            raise ValueError("its path leads outside the upload")
        with archives[file].open(str(member)) if member else path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    if not isinstance(data, bytes) or not data:
        raise ValueError("the image is empty")
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data
