"""Reads the rows of a Parquet file."""

import base64
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

from saltus.errors import SaltusError, describe
from saltus.extras import require
from saltus.logs import limits
from saltus.logs.inputs import Input
from saltus.logs.scan import Record
from saltus.logs.values import located

_ROWS_AT_ONCE = 32


def rows(file: IO[bytes], size: int, source: Input) -> Iterator[Record]:
    require("parquet", "pyarrow")
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    number = unpacked = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        limits.check_expansion(size, sum(group.total_byte_size for group in groups))
        for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            unpacked += batch.nbytes
            limits.check_expansion(size, unpacked)
            if batch.nbytes > limits.RECORD_SIZE:
                for i in range(len(batch)):
                    with located(f"{source.name}, row {number + i + 1}"):
                        limits.check_size(batch.slice(i, 1).nbytes)
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield Record(
                    {key: _plain(item) for key, item in row.items()}, source, number, f"row {number}"
                )
    except (pyarrow.ArrowException, OSError, KeyError, ValueError, OverflowError) as error:
        raise SaltusError(
            f"{source.name}: cannot read it as Parquet ({describe(error)}); write it again"
        ) from None


def _plain(value: Any) -> Any:
    """Convert a value from Arrow to JSON's types."""
    if isinstance(value, dict):
        # A column gives each object the keys of all the others, with nulls.
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, str | int | float | None) else str(value)
