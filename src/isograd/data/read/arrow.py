"""Read the records that come through Arrow: those of Parquet files, Arrow files and Hub data sets."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from isograd.core.errors import InputError, located, needing_extra
from isograd.data.raw_record import Record
from isograd.data.read.sources import HubSet, looks_like_data

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
MAGIC_BYTES = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)
_BATCH_ROWS = 64


def hub_records(source: HubSet) -> Iterator[Record]:
    """Download a Hub data set with `datasets`, and yield its rows."""
    with located(f"{source.name}: no file has that name, and to look on the Hub"), needing_extra("hub"):
        import datasets
    try:
        table = datasets.load_dataset(source.name, source.subset, split=source.split)
    except Exception as error:  # the Hub client and each builder raise their own kinds of error
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(
            f"{source.name}: no file has that name, and it does not load from the Hub: {cause}. "
            "Give a path, or OWNER/NAME[:SUBSET[:SPLIT]]"
        ) from None
    return arrow_records(source.name, table.with_format("arrow").iter(_BATCH_ROWS))


def unread_hub_files(source: HubSet) -> list[str]:
    """List the data files of a Hub split that `datasets` skips, since it reads only the most common format.

    It skips files only if it has to find them itself. If a data set's card lists the files, it reads them all.
    """
    try:
        from datasets.data_files import DataFilesList, get_data_patterns
        from datasets.load import dataset_module_factory

        module = dataset_module_factory(source.name)
        if module.builder_configs_parameters.metadata_configs:
            return []
        kept = module.builder_configs_parameters.builder_configs[0].data_files
        is_local = os.path.isdir(source.name)
        root = os.path.realpath(source.name) if is_local else f"hf://datasets/{source.name}@{module.hash}"
        patterns = get_data_patterns(root)
        splits = patterns.keys() & re.findall(r"\w+", source.split)  # a split may be train[:10%] or train+test
        found = {file for split in splits for file in DataFilesList.from_patterns(patterns[split], root)}
    except Exception:  # offline, there is only a cached copy to read. `hub_records` reports any other cause
        return []
    unread = found.difference(*kept.values())
    return sorted(file.removeprefix(f"{root}/") for file in unread if looks_like_data(file))


def file_batches(stream: Any, head: bytes) -> Iterator[Any]:
    """Yield the record batches of a Parquet or Arrow file, whose first bytes are `head`."""
    from pyarrow import ipc, parquet  # slow to import

    if head.startswith(_ARROW_FILE):
        reader = ipc.open_file(stream)
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index)
    elif head.startswith(_ARROW_STREAM):
        yield from ipc.open_stream(stream)
    else:
        # Read through a buffer, so that not even one row group has to fit in memory.
        table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        yield from table.iter_batches(_BATCH_ROWS, use_threads=False)


def arrow_records(name: str, batches: Iterable[Any]) -> Iterator[Record]:
    """Yield a record for each row of Arrow record batches. `name` is what messages call their source."""
    import pyarrow

    count = 0
    try:
        for batch in batches:
            batch.validate(full=True)
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="strict"):
                    count += 1
                    yield Record(f"{name}, row {count}", {key: _without_nulls(value) for key, value in row.items()})
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{name}: not valid Parquet or Arrow after {count} rows ({str(error).strip()})") from None


def _without_nulls(value: Any) -> Any:
    """Drop null keys. Arrow adds them to give all objects in a column one schema, and templates would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    may_hold_objects = isinstance(value, list) and value and not isinstance(value[0], (int, float, str))
    if may_hold_objects:
        return [_without_nulls(item) for item in value]
    return value
