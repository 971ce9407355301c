"""Point one of our commands at the root config of a user's own Hydra project.

Hydra would look for that config beside our code, and prefer our config groups to the user's of the
same name. It would also refuse an argument that the user's config does not declare. So the command
line is rewritten before Hydra reads it.
"""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path

COMMAND_NODE = "lightning_sampling_command"
"""The key under which a command's own arguments are added to a user's config."""

_FLAGS = {"--config-name": "name", "--config-path": "path", "--config-dir": "dir"}
_FLAGS |= {"-cn": "name", "-cp": "path", "-cd": "dir"}
_USUAL_FOLDERS = "conf", "configs", "."


def split_config_flags(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the config's `name`, `path` and `dir` where they are given, and the other arguments.

    >>> split_config_flags(["-cn", "train", "seed=1", "--config-dir=conf"])
    ({'name': 'train', 'dir': 'conf'}, ['seed=1'])
    """
    flags, others, waiting = {}, [], iter(arguments)
    for argument in waiting:
        flag, has_value, value = argument.partition("=")
        if flag in _FLAGS:
            flags[_FLAGS[flag]] = value if has_value else next(waiting, "")
        else:
            others.append(argument)
    return flags, others


def rewrite_arguments(
    arguments: Sequence[str], our_folder: Path, own_keys: Collection[str], settings: Sequence[str]
) -> list[str]:
    """Return the arguments for Hydra. They stay as they are unless they name a user's root config.

    Args:
        our_folder: The folder of our configs, which are then looked for after the user's.
        own_keys: The command's own arguments, which go under `COMMAND_NODE`.
        settings: Overrides of Hydra's settings that our own root config has in it.
    """
    flags, others = split_config_flags(arguments)
    if not flags.keys() & {"name", "path"}:
        return list(arguments)
    name = flags.get("name", "config").removesuffix(".yaml")
    folders = [flags[key] for key in ("path", "dir") if key in flags] or _USUAL_FOLDERS
    folder = next((each for each in folders if Path(each, f"{name}.yaml").is_file()), None)
    if folder is None:
        if "path" not in flags and not (our_folder / f"{name}.yaml").is_file():
            sys.exit(
                f"error: --config-name: there is no {name}.yaml in {', '.join(folders)}, which "
                f"hold {', '.join(_list_configs(folders)) or 'no config'}. Check the name, or give "
                "its folder as --config-dir."
            )
        return list(arguments)

    keys = [argument.lstrip("+").partition("=")[0] for argument in others]
    rewritten = [
        f"+{COMMAND_NODE}.{argument.lstrip('+')}" if key in own_keys else argument
        for key, argument in zip(keys, others, strict=True)
    ]
    # Hydra takes overrides only in one run, with no flag among them.
    first = next((at for at, each in enumerate(others) if _is_override(each)), len(others))
    rewritten[first:first] = [each for each in settings if each.partition("=")[0] not in keys]
    further = flags["dir"] if flags.get("dir", folder) != folder else our_folder
    root = f"--config-path={Path(folder).absolute()}", f"--config-name={name}"
    return [*root, f"--config-dir={further}", *rewritten]


def refuse_unnamed_root(arguments: Sequence[str], our_name: str) -> None:
    """Stop if the demo's config would be used inside a project that has root configs of its own."""
    names = _list_configs(_USUAL_FOLDERS[:2])
    if names and our_name not in names and not split_config_flags(arguments)[0]:
        sys.exit(
            f"error: --config-name: is not given, and this project has {', '.join(names)}. Name "
            f"one of those, or {our_name} for the demo's config."
        )


def _list_configs(folders: Sequence[str]) -> list[str]:
    return sorted({path.stem for folder in folders for path in Path(folder).glob("*.yaml")})


def _is_override(argument: str) -> bool:
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))
