"""Parquet files."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from topwork.finetune.data.examples import Examples
from topwork.finetune.data.readers.files import File, check_width
from topwork.finetune.data.streams import CHUNK_BYTES, CHUNK_ROWS, Stream


def read(file: File) -> Stream:
    with pq.ParquetFile(file.path) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
    check_width(file.name, len(schema))
    index = [name for name in schema.names if name.startswith("__index_level_")]  # pandas'.
    size = sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
    rows = min(CHUNK_ROWS, 1 + CHUNK_BYTES * metadata.num_rows // max(1, size))

    def tables() -> Iterator[pa.Table]:
        # Without a buffer of its own, the reader takes in a whole row group at once.
        with pq.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as parquet:
            if file.is_streamed and metadata.num_rows:
                yield from map(pa.table, parquet.iter_batches(rows, use_threads=False))
            else:
                yield parquet.read()

    def chunks() -> Iterator[Examples]:
        done = 0
        for table in tables():
            places = [f"row {done + row + 1}" for row in range(len(table))]
            yield Examples.of(file.name, table.drop_columns(index), places)
            done += len(table)

    return Stream(file.name, metadata.num_rows, chunks)
