"""Name the columns of numbers that nulls turn into a list, in some batches only."""

from collections.abc import Iterator

from lightning_sampling.errors import listing
from lightning_sampling.mixture.carving import Use
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.table_columns import is_number

_CHUNK_ROWS = 1 << 14


def null_notes(uses: list[Use]) -> list[str]:
    roles = (parts for use in uses if not use.recipe.config.lm for parts in use.sources.values())
    sized = ([part for part in parts if isinstance(part, SizedSource)] for parts in roles)
    names = list(dict.fromkeys(name for parts in sized if parts for name in _nulls(parts)))
    if not names:
        return []
    return [
        f"Numbers with nulls: {listing(names)}. A batch that has a null holds a list there, and "
        f"not a tensor. For NaN, stack the column in fields, as in {{x: [{names[0]}]}}; or fill it "
        "in map, or drop those rows with filter."
    ]


def _nulls(partitions: list[SizedSource]) -> Iterator[str]:
    """What the user's own functions make of a null is not known."""
    view, finish = partitions[0].arrow, partitions[0].finish
    if view is None or finish.transforms or finish.collate_fn:
        return
    picked = finish.fields and {str(column) for column in finish.fields.values()}
    for name, column in zip(view.table.column_names, view.table.columns, strict=True):
        if column.null_count and is_number(column.type) and (not picked or name in picked):
            is_null = column.is_null().to_numpy()
            is_null = is_null if view.indices is None else is_null[view.indices]
            # A filter may have dropped them all.
            chunks = (some for part in partitions for some in part.selection.chunks(_CHUNK_ROWS))
            if any(is_null[addresses].any() for addresses in chunks):
                yield name
