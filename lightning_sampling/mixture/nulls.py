"""Find the numeric columns with nulls, which are a tensor in some batches and a list in others."""

from collections.abc import Iterator

from lightning_sampling.errors import join_names
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.tables import is_number

_CHUNK_ROWS = 1 << 14


def null_notes(uses: list[UsedSplit]) -> list[str]:
    """Return the preview's note on a source's numeric columns with nulls, if it has any."""
    found: list[str] = []
    for use in uses:
        for partitions in use.sources.values():
            sized = [source for source in partitions if isinstance(source, SizedSource)]
            if sized and not use.builder.config.lm:
                found += _columns_with_nulls(sized)
    names = list(dict.fromkeys(found))
    if not names:
        return []
    return [
        f"Numbers with nulls: {join_names(names)}. A batch that has a null holds a list there, and "
        f"not a tensor. For NaN, stack the column in fields, as in {{x: [{names[0]}]}}; or fill it "
        "in map, or drop those rows with filter."
    ]


def _columns_with_nulls(partitions: list[SizedSource]) -> Iterator[str]:
    """Yield the numeric columns in which a null reaches the default collation."""
    view, postprocess = partitions[0].arrow, partitions[0].postprocess
    # What the user's own functions make of a null is not known.
    if view is None or postprocess.has_functions:
        return
    picked = postprocess.fields and {str(column) for column in postprocess.fields.values()}
    for name, column in zip(view.table.column_names, view.table.columns, strict=True):
        if column.null_count and is_number(column.type) and (not picked or name in picked):
            is_null = column.is_null().to_numpy()
            is_null = is_null if view.indices is None else is_null[view.indices]
            # A filter may have dropped every row that has a null.
            chunks = (some for part in partitions for some in part.selection.chunks(_CHUNK_ROWS))
            if any(is_null[addresses].any() for addresses in chunks):
                yield name
