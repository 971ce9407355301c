"""Work out the splits and the classes of pictures, sounds or films from their paths.

>>> paths = ["train/bus/1.png", "train/train/more/2.png", "test/3.png"]
>>> splits, rests = sort_into_splits("sources.a", paths)
>>> splits, find_class_names("sources.a", rests[:2], MediaOptions(None, None, False))
(['train', 'train', 'test'], ['bus', 'train'])
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from lightning_sampling.config.load import MediaOptions
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.files.formats import SUFFIXES
from lightning_sampling.files.paths import MEDIA_SUFFIXES, FoundFile, is_notice
from lightning_sampling.files.split_names import SPLIT_OF, is_split_name, words_in

Steps = tuple[str, ...]
"""The folders and the file's name that make up a path."""

_PLAIN_FOLDERS = frozenset(
    "all audio clip data file frame image img jpegimage photo pic picture raw sample sound unknown"
    " unlabeled unlabelled video wav".split()
)
"""The names of a folder that holds all the files, and is no class."""
_MASK_FOLDERS = frozenset("annotation gt label mask segmentation segmentationclas".split())


def is_media_folder(found: Sequence[FoundFile]) -> bool:
    """Return whether local files are mostly media, and not data with a picture beside it."""
    suffixes = [entry.file.suffix for entry in found if not (entry.file.url or is_metadata(entry))]
    media = sum(suffix in MEDIA_SUFFIXES for suffix in suffixes)
    return media > sum(suffix in SUFFIXES for suffix in suffixes)


def is_metadata(entry: FoundFile) -> bool:
    """Return whether a file is a table that describes the media in its folder."""
    name = entry.relative_path.rpartition("/")[2]
    return name.startswith("metadata.") and entry.file.suffix in (".csv", ".jsonl", ".parquet")


def select_media(found: Sequence[FoundFile]) -> tuple[str, list[FoundFile], list[FoundFile]]:
    """Return the kind of media that most files are, those files, and all others that hold data."""
    from datasets.packaged_modules.audiofolder.audiofolder import AudioFolder
    from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder
    from datasets.packaged_modules.videofolder.videofolder import VideoFolder

    kinds = {"image": ImageFolder, "video": VideoFolder, "audio": AudioFolder}
    suffix = Counter(e.file.suffix for e in found if e.file.suffix in MEDIA_SUFFIXES).most_common(1)
    kind = next(kind for kind, folder in kinds.items() if suffix[0][0] in folder.EXTENSIONS)
    suffixes = set(kinds[kind].EXTENSIONS) - {".pdf", ".h5", ".hdf"}
    media = [entry for entry in found if entry.file.suffix in suffixes]
    others = [entry for entry in found if entry.file.suffix not in suffixes]
    return kind, media, [entry for entry in others if not (is_metadata(entry) or is_notice(entry))]


def sort_into_splits(where: str, paths: Sequence[str]) -> tuple[list[str], list[Steps]]:
    """Return each path's split, and the path's parts without the folder that names the split.

    The splits are given by the first level of folders in which every name has a split's word, or
    else by the files' names. So the class `train` beside `bus` and `car` is no split.
    """
    all_steps = [tuple(path.split("/")) for path in paths]
    for level in (*range(max(map(len, all_steps)) - 1), -1):
        names = [steps[level] if level < len(steps) - 1 else "" for steps in all_steps]
        split_of = {name: {SPLIT_OF[word] for word in words_in(name)} for name in set(names)}
        if all(len(named) == 1 for named in split_of.values()):
            if len(set().union(*split_of.values())) > 1 or all(map(is_split_name, split_of)):
                rests = [s[:level] + s[level + 1 :] if level >= 0 else s for s in all_steps]
                return [min(split_of[name]) for name in names], rests
        if level >= 0:
            _check_is_class(where, names, all_steps, level)
    return ["train"] * len(paths), all_steps


def find_class_names(where: str, paths: Sequence[Steps], options: MediaOptions) -> list[str]:
    """Return the class of each file of one split, or none if its folders are not classes.

    A file's class is the first folder in which the paths differ. If all files lie equally deep and
    several levels differ, `load.class_folder` must say which is meant.
    """
    is_wanted = options.drop_labels is False
    folders = {steps[:-1] for steps in paths}
    if len(folders) == 1:
        name = "".join(paths[0][-2:-1])
        is_class = name and (is_wanted or name.lower().removesuffix("s") not in _PLAIN_FOLDERS)
        return [name] * len(paths) if is_class else []
    depths = set(map(len, folders))
    levels = [
        level for level in range(max(depths)) if len({f[level : level + 1] for f in folders}) > 1
    ]
    level, example = levels[0], "/".join(paths[0])
    if options.class_folder == "last" and all(folders):
        return [steps[-2] for steps in paths]
    if len(depths) == 1 and len(levels) > 1 and options.class_folder is None:
        raise SamplingError(
            f"{where}.path: the class of {example} could be {paths[0][level]} or {paths[0][-2]}. "
            "Set load.class_folder to first or last, or load.drop_labels: true for no classes."
        )
    names = {folder[level].lower().removesuffix("s") for folder in folders if len(folder) > level}
    if names & _PLAIN_FOLDERS and names & _MASK_FOLDERS and not is_wanted:
        raise SamplingError(
            f"{where}.path: the folders {join_names(sorted(names))} look like pictures and their "
            "masks. Pair them in a metadata.csv with file_name and mask_file_name, or set "
            "load.drop_labels: false if they are classes."
        )
    if loose := ["/".join(steps) for steps in paths if len(steps) - 1 <= level]:
        raise SamplingError(
            f"{where}.path: has files in class folders, and also {join_names(loose, 3)} in none. "
            "Move those, or set load.drop_labels: true if the folders are not classes."
        )
    return [steps[level] for steps in paths]


def _check_is_class(where: str, names: list[str], all_steps: list[Steps], level: int) -> None:
    """Raise if one of the folders at a level may be a split, although the others are not.

    A folder `train` that holds only files passes as a class.
    """
    plain, splits_by_rest = (
        set(filter(is_split_name, set(names))),
        defaultdict[str, dict[str, str]](dict),
    )
    for name in set(names):
        if word := re.search("train|test|val", name.lower()):
            splits_by_rest[name.lower().replace(word[0], "", 1)][word[0]] = name
    # Names such as trainA and testA differ only in their split's word.
    plain.update(*(own.values() for own in splits_by_rest.values() if len(own) > 1))
    for name, steps in zip(names, all_steps, strict=True) if plain else ():
        if name in plain and (name.lower() != "train" or len(steps) > level + 2):
            others = sorted({each or "loose files" for each in names} - {name})
            raise SamplingError(
                f"{where}.path: {name} may be a split or a class, beside {join_names(others, 4)}. "
                "Name each split's folder, as in path: {train: ..., test: ...}, or read all files "
                "as one split with a glob such as folder/**/*.png."
            )
