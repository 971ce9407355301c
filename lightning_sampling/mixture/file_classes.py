"""Read the names of the classes that Parquet and Arrow files declare."""

import pyarrow as pa

from lightning_sampling.cache.entries import cached_value
from lightning_sampling.cache.stored import features_of
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.features import class_mismatch_error, read_features
from lightning_sampling.files.formats import format_of
from lightning_sampling.files.identity import files_identity
from lightning_sampling.sources.classes import Classes, classes_in_features


def classes_in_files(files: list[DataFile], cached_schema: pa.Schema | None = None) -> Classes:
    """Return the classes that Parquet or Arrow files declare, and raise if the files disagree.

    `cached_schema` is that of the files' rows in the cache, if they have been converted.
    """
    tables = [file for file in files if format_of(file) in ("parquet", "arrow")]
    if not tables:
        return {}
    is_local = tables[0].url is None
    # Converted local files are cheap to open again. Of others, the first must declare classes
    # for the rest to be opened.
    checks_every_file = is_local and cached_schema is not None and len(tables) > 1

    def read_all() -> Classes:
        first, classes = None, Classes()
        for file in tables:
            declared = classes_in_features(read_features(file))
            if declared and first is None:
                first, classes = file, declared
            elif declared and first and declared != classes:
                raise class_mismatch_error(file, first)
            elif not (classes or checks_every_file):
                break
        return classes

    # Most files name no classes, and that shows without a request or an entry in the cache.
    if not checks_every_file and (is_local or cached_schema is not None):
        features = read_features(tables[0]) if cached_schema is None else features_of(cached_schema)
        classes = classes_in_features(features)
        if not classes or len(tables) == 1:
            return classes
    return cached_value(files[0].where, "classes", files_identity(files), read_all)
