"""Sort a folder's files into splits by their names, so that test.csv is not trained on."""

import re

from lightning_sampling.errors import SamplingError
from lightning_sampling.files.paths import FoundFile

SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def words_in(name: str) -> list[str]:
    """Return the words for splits, such as `dev`, in a name or a path."""
    words = re.split(r"[^a-z]+", name.lower())
    stems = {word.removesuffix("set").removesuffix("data") for word in words}
    return [word for word in SPLIT_OF if word in stems]


def is_split_name(name: str) -> bool:
    """Return whether a file's or a folder's name is just a split's word, as `test-00-of-08` is."""
    return re.sub("[^a-z]|of|set|data|split", "", name.lower().partition(".")[0]) in SPLIT_OF


def split_words(entry: FoundFile) -> list[str]:
    """Return the words for splits in the path of a file that was found in a folder."""
    return words_in(entry.relative_path) if entry.is_in_folder else []


def is_plainly_named(entry: FoundFile) -> bool:
    return any(map(is_split_name, entry.relative_path.split("/")))


def group_by_split(found: list[FoundFile]) -> dict[str, list[FoundFile]]:
    """Group files by the split that their names give. If no name gives one, all are `train`."""
    where, splits = found[0].file.where, dict[str | None, list[FoundFile]]()
    for entry in found:
        named = list(dict.fromkeys(SPLIT_OF[word] for word in split_words(entry)))
        if len(named) > 1:
            raise SamplingError(
                f"{where}.path: {entry.file.name} could belong to {' or '.join(named)}. Say "
                "which is which, as in path: {train: ..., test: ...}."
            )
        splits.setdefault(named[0] if named else None, []).append(entry)
    if None in splits and len(splits) > 1:
        named_file = next(entries[0].file for split, entries in splits.items() if split)
        raise SamplingError(
            f"{where}.path: {named_file.name} is named after a split, but "
            f"{splits[None][0].file.name} is not. Say which is which, as in path: {{train: ..., "
            "test: ...}, or use a glob to read them all as one."
        )
    return {split or "train": entries for split, entries in splits.items()}
