"""Offer lightning_sampling's `data` config group to every Hydra app in this environment.

Every such app imports this module, so it offers nothing else, and it does not import the package,
which would bring in torch. An app's own files of the same name come first.
"""

from importlib.util import find_spec
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.search_path_plugin import SearchPathPlugin

_SCHEME = "lightning-sampling"


class DataGroupSource(file_config_source.FileConfigSource):
    """The package's conf folder, with all but `data` hidden."""

    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def is_group(self, config_path: str) -> bool:
        return config_path.split("/")[0] in ("", "data") and super().is_group(config_path)

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith("data/") and super().is_config(config_path)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = super().list(config_path, results_filter)
        return [name for name in names if config_path or name == "data"]


class LightningSamplingSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        spec = find_spec("lightning_sampling")
        if spec is None or spec.origin is None:
            return
        package = Path(spec.origin).parent
        # Inside the package when it came from a wheel, and beside it in an editable install.
        root = package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
        search_path.append("lightning_sampling", f"{_SCHEME}://{root}")
