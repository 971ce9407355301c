"""Give a class one number in all splits and sources, going by its name.

Under one key of the batch, the classes are numbered in this order:

1. Those in `classes`, or else those that the checkpoint had.
2. The others of the splits that are trained on.
3. The others of the splits that are only evaluated.

Within a step, a split's list keeps its order if it has all of the step's names. Otherwise the names
are sorted. So the numbers never depend on what the sources are called.

>>> merge_names([["dog", "cat"], ["dog"]]), merge_names([["dog", "cat"], ["elk", "ant"]])
(['dog', 'cat'], ['ant', 'cat', 'dog', 'elk'])
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError, join_names, short_repr
from lightning_sampling.mixture.labels import (
    DeclaredLabels,
    dotted,
    list_cells,
    locate_labels,
    map_keeps_labels,
    peek_samples,
    read_text_labels,
)
from lightning_sampling.mixture.record import DataRecord
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.sources.classes import Column, Renumbering, find_label_columns, iter_labels

_USUAL_KEYS = "label", "labels"


class _PlainLabels(NamedTuple):
    """One column of labels in a split that does not declare its classes."""

    use: UsedSplit
    column: Column
    example: str | int
    names: list[str] | None
    """All texts in the column, if it holds text and setup can know them."""


class ClassNumbering:
    """The classes' numbers in a batch. Creating it makes the sources renumber their labels.

    Args:
        given: The option `classes`.
        saved: What a checkpoint remembers.
    """

    def __init__(
        self, uses: Sequence[UsedSplit], given: Mapping[str | None, list[str]], saved: DataRecord
    ) -> None:
        self.notes: list[str] = []
        self.by_key: dict[str, list[list[str]]] = {}
        """The names in the order of their numbers, as a `DataRecord` holds them."""
        self._names: dict[tuple[str, str], list[str]] = {}
        """The same, by source and batch key."""
        uses = sorted(uses, key=lambda use: "train" not in use.sources)
        peek = cache(peek_samples)
        declared = _locate_declared_labels(uses, bool(given), saved)
        given_by_key = _assign_keys(given, declared, uses, peek)
        for key in dict.fromkeys([*declared, *given_by_key, *saved.classes]):
            own = declared.get(key, [])
            column = own[0].column if own else _parse_key(key)
            others = [use for use in uses if not any(labels.use is use for labels in own)]
            found = (_find_plain(use, column, peek(use), key in given_by_key) for use in others)
            plain = list(filter(None, found))
            if key in given_by_key:
                if not (own or plain):
                    raise _no_labels_error(key)
                self._renumber(key, given_by_key[key], own, plain, is_given=True)
            elif own or plain:
                _refuse_renamed_classes(key, own, saved)
                self._number_by_names(key, own, plain, saved)
        if not given:
            _refuse_hidden_conflicts([labels for own in declared.values() for labels in own])
        # A key whose sources have all left keeps its numbers, since they may come back.
        self.by_key = {**saved.classes, **self.by_key}

    def names(self, source: str | None, key: str | None) -> list[str]:
        """Return the classes' names by number. Source and key may be None if one list fits."""
        matches = {
            (of_source, of_key): names
            for (of_source, of_key), names in self._names.items()
            if source in (None, of_source) and key in (None, of_key)
        }
        if len(set(map(tuple, matches.values()))) != 1:
            known = join_names(f"{key} of {name}" for name, key in matches or self._names)
            raise SamplingError(
                f"class_names: source={source!r} and column={key!r} fit "
                f"{'several lists of' if matches else 'no'} classes. Name a source and a column; "
                f"those with classes are: {known}."
            )
        return list(next(iter(matches.values())))

    def _number_by_names(
        self, key: str, declared: list[DeclaredLabels], plain: list[_PlainLabels], saved: DataRecord
    ) -> None:
        """Work out the numbering of one key from the splits' own names, and apply it."""
        for labels in plain:
            if isinstance(labels.example, str) and labels.names is None:
                raise SamplingError(
                    f"{labels.use.source.where}: has text such as {short_repr(labels.example)} "
                    f"under {key}, where other labels are numbers, and not all of its texts are "
                    "known at setup. List all names in classes."
                )
        all_saved = [names for lists in saved.classes.values() for names in lists]
        groups = [declared]
        if declared and (saved.is_from_release or len(saved.classes.get(key, ())) > 1):
            groups = _group_by_common_names(declared)
        for group in groups:
            own_plain = plain if group is groups[0] else []
            lists = [(labels.use, labels.names) for labels in group]
            lists += [(labels.use, labels.names or []) for labels in own_plain]
            present = {name for _, names in lists for name in names}
            # The checkpoint may have them under the key that they had before a transform.
            candidates = saved.classes.get(key, all_saved)
            shared = next((names for names in candidates if present & set(names)), [])
            if len(groups) == 1:
                shared = shared or saved.classes.get(key, [[]])[0]
            steps = [[names] for _, names in lists]
            if not saved.is_from_release:
                steps = [
                    [n for use, n in lists if ("train" in use.sources) == t] for t in (True, False)
                ]
            for step in steps:
                known = set(shared)
                shared = shared + merge_names(
                    [n for n in names if n not in known] for names in step
                )
            self._renumber(key, shared, group, own_plain, is_given=False)

    def _renumber(
        self,
        key: str,
        shared: list[str],
        declared: list[DeclaredLabels],
        plain: list[_PlainLabels],
        *,
        is_given: bool,
    ) -> None:
        """Make some splits use the numbers of `shared`, or raise if one cannot be made to."""
        number_of = {name: number for number, name in enumerate(shared)}
        renumbered = [labels for labels in declared if labels.names != shared[: len(labels.names)]]
        hidden = [labels for labels in declared if labels.results is not None]
        if renumbered and hidden and not is_given:
            raise _hidden_labels_error(hidden[0])
        for labels in renumbered:
            _check_known(labels.use, labels.names, number_of, may_be_filtered=True)
            _renumber_declared(labels, number_of)
        for each in plain:
            _renumber_plain(each, number_of, key, declared, is_given)
        self.by_key.setdefault(key, []).append(shared)
        uses = [labels.use for labels in declared] + [labels.use for labels in plain]
        for use in uses:
            self._names.setdefault((use.source.name, key), shared)
        if plain or any(labels.names != shared for labels in declared):
            changed = [labels.use for labels in renumbered]
            changed += [each.use for each in plain if isinstance(each.example, str)]
            self.notes.append(
                f"In the column {key!r}, the sources {join_names(dict.fromkeys(uses))} share one "
                f"numbering of {len(shared):,} classes by name: {join_names(shared, 8)}. "
                f"Renumbered: {join_names(dict.fromkeys(changed))}."
            )


def merge_names(lists: Iterable[list[str]]) -> list[str]:
    """Return the one list that has the names of all, or else all names in sorted order."""
    distinct = set(map(tuple, lists))
    names = {name for each in distinct for name in each}
    whole = [each for each in distinct if set(each) == names]
    return list(whole[0]) if len(whole) == 1 else sorted(names)


def find_moved_classes(
    saved: Mapping[str, list[list[str]]], now: Mapping[str, list[list[str]]]
) -> list[str]:
    """Return the names of a checkpoint's classes that `classes` has given other numbers."""
    moved = []
    for key, lists in saved.items():
        number_of = {name: number for number, name in enumerate(now[key][0])}
        if len(lists) == len(now[key]) == 1:
            moved += [name for at, name in enumerate(lists[0]) if number_of.get(name, at) != at]
    return moved


def describe_other_numbers(
    saved: Mapping[str, list[list[str]]], now: Mapping[str, list[list[str]]]
) -> list[str]:
    """Say under which keys `classes` has given a checkpoint's classes other numbers."""
    return [
        f"classes of {key} were {join_names(names, 5)}, now {join_names(now[key][0], 5)}"
        for key, lists in saved.items()
        for names in lists
        if not any(other[: len(names)] == names for other in now[key])
    ]


def _locate_declared_labels(
    uses: Sequence[UsedSplit], has_given: bool, saved: DataRecord
) -> dict[str, list[DeclaredLabels]]:
    """Return the labels of the splits that declare classes, by their key in a batch."""
    classes = {use: use.split.classes() for use in uses}
    lists = {tuple(names) for own in classes.values() for names in own.values()}
    lists |= {tuple(names) for own in saved.classes.values() for names in own}
    by_key = defaultdict(list)
    for use, own in classes.items():
        others = lists - set(map(tuple, own.values()))
        for column, names in own.items():
            agrees = all(list(other[: len(names)]) == names[: len(other)] for other in others)
            must_trace = has_given or not (agrees and all(classes.values()))
            for labels in locate_labels(use, column, names, must_trace):
                by_key[dotted(labels.column)].append(labels)
    return dict(by_key)


def _assign_keys(
    given: Mapping[str | None, list[str]],
    declared: Mapping[str, list[DeclaredLabels]],
    uses: Sequence[UsedSplit],
    peek: Any,
) -> dict[str, list[str]]:
    """Return the option `classes` by batch key. A bare list is for the keys that have its names."""
    if None not in given:
        return {str(key): names for key, names in given.items()}
    names = set(given[None])
    found = [key for key, own in declared.items() if any(names & set(each.names) for each in own)]
    if not found:
        cells = [cell for use in uses for sample in peek(use) for cell in list_cells(sample)]
        present = {dotted(column) for column, _ in cells}
        found = [key for key in _USUAL_KEYS if key in present][:1]
        named = (column for column, value in cells if isinstance(value, str) and value in names)
        found = found or list(declared) or list(dict.fromkeys(map(dotted, named)))
        if len(found) != 1:
            raise _no_labels_error(None)
    return dict.fromkeys(found, given[None])


def _parse_key(key: str) -> Column:
    return tuple(int(step) if step.isdigit() else step for step in key.split("."))


def _find_plain(
    use: UsedSplit, column: Column, samples: list[Any], is_given: bool
) -> _PlainLabels | None:
    """Return the labels that a split has in a column of some of its samples, if it has any.

    With `is_given`, a column whose samples are all null counts too, as later rows may have names.
    """
    values = [label for sample in samples for label in iter_labels(sample, column)]
    labels = (each for each in values if type(each) is str or (type(each) is int and each >= 0))
    if (example := next(labels, None)) is None:
        is_unseen = not samples or (values and set(map(type, values)) == {type(None)})
        return _PlainLabels(use, column, "", None) if is_given and is_unseen else None
    is_single = all(len(list(iter_labels(sample, column))) < 2 for sample in samples)
    names = read_text_labels(use, column) if isinstance(example, str) and is_single else None
    return _PlainLabels(use, column, example, names)


def _renumber_declared(labels: DeclaredLabels, number_of: Mapping[str, int]) -> None:
    numbers = {old: number_of[name] for old, name in enumerate(labels.names) if name in number_of}
    is_strict = len(numbers) < len(labels.names)
    if labels.results is None:
        _add_renumbering(labels.use, labels.roles, Renumbering(labels.column, numbers, is_strict))
        return
    results = [(numbers[old], sample) for old, sample in labels.results.items() if old in numbers]
    found = [find_label_columns(sample, number) for number, sample in results]
    if len(found) > 1 and set.intersection(*found):
        return  # The user's own function gives the numbers that `classes` asks for.
    if not map_keeps_labels(labels):
        raise SamplingError(
            f"{labels.use.source.where}: numbers its classes unlike classes, and its map or its "
            f"dataset makes something else of {labels.loaded[-1]} before they can be renumbered. "
            "Do that in transform."
        )
    early = Renumbering(labels.loaded, numbers, is_strict)
    _add_renumbering(labels.use, labels.roles, early, "early_renumberings")


def _renumber_plain(
    labels: _PlainLabels,
    number_of: Mapping[str, int],
    key: str,
    declared: list[DeclaredLabels],
    is_given: bool,
) -> None:
    """Turn a split's texts into numbers, and check that numbers without names can be trusted."""
    use, numbers = labels.use, dict[Any, int](number_of)
    if all(re.fullmatch(r"-?[1-9]\d*|0", name) for name in number_of):
        # The classes are named by numbers, so a number is a name.
        numbers |= {int(name): number for name, number in number_of.items()}
    elif declared and not is_given and not isinstance(labels.example, str):
        raise SamplingError(
            f"{use.source.where}: has numbers such as {labels.example} under {key} and no names "
            f"for them, while {declared[0].use} has {join_names(declared[0].names, 4)}. List the "
            "names in the order of those numbers in classes. If they are another task's, give "
            "them another key with fields."
        )
    else:
        numbers |= {number: number for number in number_of.values()}
    _check_known(use, labels.names or [], number_of, may_be_filtered=False)
    is_unchanged = all(old == new for old, new in numbers.items() if isinstance(old, int))
    if is_given or isinstance(labels.example, str) or not is_unchanged:
        _add_renumbering(use, list(use.sources), Renumbering(labels.column, numbers, True))


def _add_renumbering(
    use: UsedSplit, roles: list[str], renumbering: Renumbering, field: str = "renumberings"
) -> None:
    for source in (source for role in roles for source in use.sources[role]):
        added: dict[str, Any] = {field: (*getattr(source.postprocess, field), renumbering)}
        source.postprocess = replace(source.postprocess, **added)


def _check_known(
    use: UsedSplit, names: list[str], number_of: Mapping[str, int], *, may_be_filtered: bool
) -> None:
    """Raise if `classes` lacks some of a split's names, unless a filter may leave those out."""
    missing = [name for name in names if name not in number_of]
    if missing and not (may_be_filtered and use.source.filter):
        raise SamplingError(
            f"classes: lacks {join_names(missing, 6)}, which {use} has. Add those, or leave their "
            "rows out with filter."
        )


def _refuse_renamed_classes(key: str, declared: list[DeclaredLabels], saved: DataRecord) -> None:
    """Raise if a split that has lost no row has new names in place of the checkpoint's."""
    known = {name for names in saved.classes.get(key, ()) for name in names}
    gone = known.difference(*(labels.names for labels in declared))
    for labels in declared if known else ():
        match, new = labels.use.match, [name for name in labels.names if name not in known]
        if new and match and (match.change is None or (gone and match.has_only_grown)):
            raise SamplingError(
                f"{labels.use.source.where}: has the checkpoint's rows, but also the classes "
                f"{join_names(new, 5)}. If a class was renamed, list all names in classes, in the "
                f"order of the checkpoint's: {join_names(saved.classes[key][0])}."
            )


def _refuse_hidden_conflicts(all_labels: list[DeclaredLabels]) -> None:
    """Raise if labels that cannot be followed share a name with others under another key."""
    for hidden in (labels for labels in all_labels if labels.results is not None):
        number_of = {name: number for number, name in enumerate(hidden.names)}
        for other in (labels for labels in all_labels if labels.use is not hidden.use):
            pairs = enumerate(other.names)
            if other.names != hidden.names and any(number_of.get(n, at) != at for at, n in pairs):
                raise _hidden_labels_error(hidden)


def _group_by_common_names(all_labels: list[DeclaredLabels]) -> list[list[DeclaredLabels]]:
    """Group the columns that share a class name, directly or through others, in order.

    Earlier releases gave each such group a numbering of its own.
    """
    groups: list[tuple[set[str], list[int]]] = []
    for index, labels in enumerate(all_labels):
        names, members, others = set(labels.names), [index], []
        for group_names, group_members in groups:
            if group_names.isdisjoint(labels.names):
                others.append((group_names, group_members))
            else:
                names |= group_names
                members += group_members
        groups = [*others, (names, sorted(members))]
    in_order = sorted(members for _, members in groups)
    return [[all_labels[index] for index in members] for members in in_order]


def _hidden_labels_error(labels: DeclaredLabels) -> SamplingError:
    return SamplingError(
        f"{labels.use.source.where}: the splits number their classes differently, and its map, "
        f"transform or fields makes something else of the numbers in {labels.loaded[-1]}. List all "
        "names in classes: a transform is then given those numbers, unless it returns them itself."
    )


def _no_labels_error(key: str | None) -> SamplingError:
    problem = f"no source has labels under {key}" if key else "it is not clear which key has labels"
    return SamplingError(
        f"classes: {problem}. Name the batch's key, as in {{species: [cat, dog]}}."
    )
