"""Reads Parquet files and Hugging Face datasets. Their libraries are slow to import."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loomwork.clients.errors import JobError
from loomwork.clients.extras import require_extra
from loomwork.orchestrator.job import InputSettings

HUB_PREFIX = "hf:"

_BATCH_ROWS = 512
_BUFFER_BYTES = 2**20


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        raise JobError("Parquet is read from a file, and not from a pipe")
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                yield from batch.to_pylist(maps_as_pydicts="strict")
    except (ArrowException, OSError, ValueError, KeyError) as error:
        raise JobError(f"cannot read {path} as Parquet: {error}") from None


def is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))


def read_dataset(source: str | Path, settings: InputSettings) -> Iterator[dict[str, Any]]:
    """A name that `load_dataset` takes, or a folder that `save_to_disk` wrote."""
    require_extra("datasets", "a Hugging Face dataset", "datasets")
    import datasets

    try:
        if isinstance(source, Path):
            loaded = datasets.load_from_disk(source)
        else:
            loaded = datasets.load_dataset(source, settings.subset, streaming=True)
        if isinstance(loaded, dict):
            split = settings.split or ("train" if len(loaded) > 1 else next(iter(loaded)))
            if split not in loaded:
                raise ValueError(f"set input.split to one of {', '.join(map(str, loaded))}")
            loaded = loaded[split]
        yield from loaded.with_format(None)
    except Exception as error:  # the library's errors have no common base
        raise JobError(f"cannot read the dataset {source}: {error}") from error
