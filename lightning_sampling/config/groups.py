"""Read `sources`, whose entries are sources or groups of further entries, into flat mappings.

>>> web = {"weight": 3, "sources": {"books": "books.jsonl", "news": None}}
>>> found = read_sources(Options({"sources": {"web": web}}, "", ["sources"]))
>>> list(found.sources), list(found.groups), found.removed
(['web/books'], ['web'], {'web/news'})
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

from lightning_sampling.config.datasets import is_bare_table
from lightning_sampling.config.options import Options, is_target, option, option_names, to_builtin
from lightning_sampling.config.source import SourceConfig, config_path, read_source
from lightning_sampling.config.tokens import read_tokens
from lightning_sampling.errors import SamplingError, join_names


def _read_max_samples(options: Options, key: str) -> int | None:
    if read_tokens(options, key) is not None:
        options.fail(key, "is in tokens, and a group is capped in samples. Cap its members.")
    return options.cap(key, f". For a part of the group, use fraction: {options.get(key)}.")


@dataclass(frozen=True, kw_only=True)
class GroupConfig:
    """The options of one group. docs/mixing.md says what each means."""

    name: str
    groups: tuple[str, ...]
    """The groups that this one is in, from the outermost one on."""
    is_off: bool = False
    """Whether all of its sources are off."""
    weight: Fraction | None = option(Options.number)
    fraction: Fraction | None = option(Options.number)
    max_samples: int | None = option(_read_max_samples)
    temperature: Fraction | None = option(Options.number, least=Fraction(1, 100))

    @property
    def where(self) -> str:
        return config_path(self.name, self.groups)


Member = SourceConfig | GroupConfig


class SourceTree(NamedTuple):
    """The sources and groups of a config, in the order of their names."""

    sources: Mapping[str, SourceConfig]
    groups: Mapping[str, GroupConfig]
    removed: set[str]
    """The names of the entries that are `null`, and of the groups that hold only such entries."""


def read_sources(options: Options) -> SourceTree:
    """Read the module's `sources`."""
    entries = dict[str, tuple[tuple[str, ...], Any]]()
    for name, path, value in _walk(options, ()):
        if entries.setdefault(name, (path, value))[0] != path:
            raise SamplingError(
                f"{config_path(name, path)}: is called {name}, and so is "
                f"{config_path(name, entries[name][0])}. Rename one of them."
            )
    given = [value for _, value in entries.values() if isinstance(value, Mapping)]
    columns = [each.get("hold_out_by") for each in given]
    counts = Counter(column for column in columns if type(column) in (str, int))
    shared = [column for column, count in counts.items() if count > 1]

    sources, groups = dict[str, SourceConfig](), dict[str, GroupConfig]()
    for name, (path, value) in sorted(entries.items()):
        if isinstance(value, GroupConfig):
            groups[name] = value
        elif value is not None:
            sources[name] = read_source(name, value, shared, path)
            if any(0 in (groups[each].fraction, groups[each].max_samples) for each in path):
                sources[name] = replace(sources[name], max_samples=0)
    if not sources:
        options.fail("sources", "has no source. Add one, such as {web: {path: web.jsonl}}.")
    filled = {group for source in sources.values() for group in source.groups}
    trained = {group for source in sources.values() if not source.is_off for group in source.groups}
    groups = {
        n: replace(each, is_off=n not in trained) for n, each in groups.items() if n in filled
    }
    return SourceTree(sources, groups, entries.keys() - sources.keys() - filled)


def _walk(options: Options, path: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Yield the name, the groups and the value of each entry. A group's value is its config."""
    given = options.get("sources", {})
    if not isinstance(given, Mapping):
        options.fail("sources", "is not a mapping. Name each source: {web: {path: web.jsonl}}.")
    if path and not given:
        options.fail("sources", "has no source. Add one, or remove the group.")
    _refuse_nameless_source(options.where("sources"), given)
    for key, value in given.items():
        if not isinstance(key, str) or not key:
            raise SamplingError(
                f"{options.where('sources')}: {key!r} is not a name. Use a non-empty string."
            )
        name = "/".join((*path[-1:], key))
        value = to_builtin(value, where := config_path(name, path))
        if not _is_group(value):
            yield name, path, value
            continue
        hints = dict.fromkeys(option_names(SourceConfig), "Set it on the group's sources.")
        own = Options(value, where, ["sources", *option_names(GroupConfig)], hints)
        yield name, path, own.read(GroupConfig, name=name, groups=path)
        yield from _walk(own, (*path, name))


def _refuse_nameless_source(where: str, given: Mapping[Any, Any]) -> None:
    """Raise if a source's options stand among the sources, as from a file that lacks its name."""
    known = option_names(SourceConfig)
    stray = {key: value for key, value in given.items() if key in known and value is not None}
    has_path = "path" in stray and not isinstance(stray["path"], Mapping)
    has_dataset = "dataset" in stray and is_target(stray["dataset"])
    if has_path or has_dataset or any(isinstance(value, int | float) for value in stray.values()):
        lines = "".join(f"\n      {key}: ..." for key in stray)
        raise SamplingError(
            f"{where}: has the options {join_names(stray)} where the names of sources belong. Put "
            f"them under a name, also in a file of the config group data/sources:\n    web:{lines}"
        )


def _is_group(value: object) -> bool:
    """Return whether an entry has `sources`, and that is not the name of a column or a split."""
    if not isinstance(value, Mapping) or type(value).__name__.endswith("DatasetDict"):
        return False
    return "sources" in value and not is_bare_table(value)
