"""Make Python start and exit sooner in every process that the tests start.

conftest.py puts this folder on PYTHONPATH, and Python imports a module of this name at startup.
tests/test_packaging.py runs the package without it.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder

# Importing Lightning makes millions of objects that stay. With the default threshold of 700 the
# collector walks them again and again, and then several more times at exit.
gc.set_threshold(50_000)
atexit.register(gc.freeze)

# torchmetrics imports these where they are installed, for metrics and plots that no test uses.
_OPTIONAL_PACKAGES = ("matplotlib", "scipy", "transformers")


def _without_optional_packages(is_available):
    def check(name, *arguments, **options):
        return not name.startswith(_OPTIONAL_PACKAGES) and is_available(name, *arguments, **options)

    return check


class _LeanTorchmetricsFinder:
    """An import hook that loads torchmetrics as if its optional packages were not installed."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torchmetrics" or not (spec := PathFinder.find_spec(name, path)):
            return None
        from unittest.mock import patch

        from lightning_utilities.core import imports

        lean = patch.multiple(
            imports,
            package_available=_without_optional_packages(imports.package_available),
            RequirementCache=_without_optional_packages(imports.RequirementCache),
        )
        spec.loader.exec_module = lean(spec.loader.exec_module)
        return spec


sys.meta_path.insert(0, _LeanTorchmetricsFinder)
