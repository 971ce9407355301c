"""The functions that a sample passes through each time that it is drawn."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lightning_sampling.config.conditions import FILE_COLUMN
from lightning_sampling.errors import SamplingError
from lightning_sampling.sources.batch_types import pick_template
from lightning_sampling.sources.classes import Renumbering
from lightning_sampling.sources.fields import Fields, pick
from lightning_sampling.sources.file_names import FileNames
from lightning_sampling.sources.functions import Function
from lightning_sampling.sources.randomness import HeldGenerators


@dataclass(frozen=True)
class Postprocess:
    """One role's transforms, `fields`, class numbers and collate function, in that order."""

    transforms: Mapping[str, Function]
    """The transforms by the name of their option, in the order in which they run."""
    fields: Fields | None
    collate_fn: Function | None
    collate_option: str = "collate_fn"
    """The option that gave `collate_fn`."""
    renumberings: tuple[Renumbering, ...] = ()
    early_renumberings: tuple[Renumbering, ...] = ()
    """Those that come before the transforms, which make something else of the labels."""
    file_names: FileNames | None = None
    """The files of the rows, if `fields` names `__file__`."""
    template: Any = None
    """The types that `batch_types.conform` gives the result, where the cache has not done so."""
    keys_with_nulls: tuple[str, ...] = ()
    """The keys under which such a source is known to have nulls."""

    @cached_property
    def generators(self) -> HeldGenerators:
        """The random generators that the transforms hold."""
        return HeldGenerators(*self.transforms.values())

    @cached_property
    def collate_generators(self) -> HeldGenerators:
        """The random generators that the collate function holds."""
        return HeldGenerators(self.collate_fn)

    @property
    def changes_rows(self) -> bool:
        """Whether a sample's values may change, and not only its keys."""
        return bool(self.transforms or self.renumberings or self.early_renumberings)

    @property
    def has_functions(self) -> bool:
        """Whether a function of the user's gets the samples before any default collation."""
        return bool(self.transforms or self.collate_fn)

    @property
    def user_objects(self) -> dict[str, Any]:
        return {**self.transforms, self.collate_option: self.collate_fn}

    def with_types(self, template: Any, null_columns: Collection[str]) -> "Postprocess":
        """Return a copy that gives rows a template's types, unless a user's function gets them."""
        if self.has_functions:
            return self
        fields = self.fields or {name: name for name in null_columns}
        keys = tuple(key for key, column in fields.items() if column in null_columns)
        return replace(self, template=pick_template(template, self.fields), keys_with_nulls=keys)

    def __call__(self, row: Any, file: str = "") -> Any:
        """Return a sample as it is given to the collate function. `file` is its `__file__`."""
        for renumbering in self.early_renumberings:
            row = renumbering(row)
        for option, transform in self.transforms.items():
            # A function that edits its argument must not edit the user's own dataset.
            row = transform(dict(row) if type(row) is dict else row)
            if row is None:
                raise SamplingError(f"{option} returned None. Return the row.")
        if self.fields and self.file_names:
            row = {
                key: file if column == FILE_COLUMN else pick(row, {key: column})[key]
                for key, column in self.fields.items()
            }
        elif self.fields is not None:
            row = pick(row, self.fields)
        for renumbering in self.renumberings:
            row = renumbering(row)
        return row
