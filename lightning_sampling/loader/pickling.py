"""Pickle the user's objects for a worker or rank that is not forked, or name the one that fails.

A pickle names a function or class by its import path. So a lambda cannot be pickled, and what a
notebook defines can be pickled but not loaded. Both become an error that names the option.
"""

import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import MethodType, SimpleNamespace
from typing import Any, NoReturn

from lightning_sampling.config.module import Config
from lightning_sampling.errors import SamplingError, describe_cause, safe_cause
from lightning_sampling.redaction import KnownSecrets
from lightning_sampling.sources.payload import Labelled, label_option
from lightning_sampling.sources.source import Source


@dataclass(frozen=True)
class _Receiver:
    """A kind of process that is sent a pickle."""

    name: str
    alternative: str
    """How the user can do without such a process."""

    def dump(self, values: Labelled, pickler: pickle.Pickler) -> None:
        """Pickle the values in turn, and name the first one that fails."""
        for label, value in values:
            try:
                pickler.dump(value)
            except Exception as error:
                raise self.explain(label, error) from safe_cause(error)

    def explain(self, label: str, error: Exception) -> SamplingError:
        """Return the error for a value that could not be pickled or loaded."""
        if isinstance(error, pickle.PicklingError | AttributeError | ImportError):
            fix = (
                "Define functions and classes at the top level of a module: not as a lambda, in a "
                'function, in a notebook or under `if __name__ == "__main__"`. Bind arguments with '
                "functools.partial"
            )
        elif isinstance(error, OSError):
            fix = "Keep the files that it reads in place"
        else:
            fix = "Open files, connections and locks at first use, and drop them in __getstate__"
        return SamplingError(
            f"{label} cannot be sent to {self.name} that is not forked ({describe_cause(error)}). "
            f"{fix}, or {self.alternative}."
        )


_WORKER = _Receiver("a worker", "set num_workers: 0")
_RANK = _Receiver("a rank", 'use strategy="ddp", which runs the script again in each rank')


def label_user_objects(sources: Iterable[Source], config: Config) -> Labelled:
    """List what these sources hold that may fail to pickle, each labelled with its option."""
    labelled = []
    for source in sources:
        given = _module_objects(config) | config.sources[source.parent].objects
        for key, value in source.user_objects.items():
            own_option = f"{config.sources[source.parent].where}.{key}"
            option = own_option if own_option in given else key
            if option in given:
                labelled.append((label_option(option, given[option]), value))
        labelled.append((f"{source.where}: its data", source))
    return labelled


def reduce_for_worker(reader: Any, user_objects: Labelled) -> tuple[Any, ...]:
    """Return the reduction with which `multiprocessing` sends a reader to a loader's worker.

    The reader holds `user_objects`. They are pickled first, so that an error can name the one at
    fault. All share one memo, so nothing is sent twice.
    """
    values = [*user_objects, ("sources: their reader", reader)]
    buffer = io.BytesIO()
    pickler = ForkingPickler(buffer)
    # An object may refer back to the reader, which must not be sent this way a second time.
    pickler.dispatch_table.pop(type(reader), None)
    _WORKER.dump(values, pickler)
    return _load_reader, (buffer.getvalue(), [label for label, _ in values], KnownSecrets())


def _load_reader(pickled: bytes, labels: list[str], _secrets: None) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    for label in labels:
        try:
            value = unpickler.load()
        except Exception as error:
            return _FailedReader(_WORKER.explain(label, error))
    return value


@dataclass(frozen=True)
class _FailedReader:
    """Replaces a reader that a worker could not load, and raises at the first batch.

    A `DataLoader` passes that error on. One that is raised while loading only ends the worker.
    """

    error: SamplingError

    def __getitem__(self, index: object) -> NoReturn:
        raise self.error


def state_for_rank(module: object, config: Config) -> dict[str, Any]:
    """Return the `__getstate__` of a data module, checking its options if a rank is being spawned.

    The module and its Trainer refer to each other, so the module cannot be pickled apart as a
    reader is. Its options are pickled once on trial instead.
    """
    if get_spawning_popen() is None:
        return vars(module)
    given = _module_objects(config)
    for source in config.sources.values():
        given |= source.objects
    labelled = [(label_option(option, value), value) for option, value in given.items()]
    _RANK.dump(labelled, _TrialPickler(module))
    return {"_secrets": KnownSecrets(), **vars(module)}


class _TrialPickler(ForkingPickler):
    """A pickler that discards its output. It skips the module, whose method an option may be."""

    def __init__(self, module: object) -> None:
        super().__init__(SimpleNamespace(write=lambda _: None))
        self._module = module
        # The reducers of tensors, pipes and the like set a file descriptor aside for the receiver.
        self._skipped_types = self.dispatch_table.keys() - {partial, MethodType}

    def reducer_override(self, obj: Any) -> Any:
        if obj is self._module or type(obj) in self._skipped_types:
            return tuple, ()
        return NotImplemented


def _module_objects(config: Config) -> dict[str, Any]:
    """Return the user's objects among the module's own options, by config path."""
    given = {key: getattr(config, key) for key in ("collate_fn", "eval_collate_fn")}
    given["lm.tokenizer"] = config.lm and config.lm.tokenizer
    return {option: value for option, value in given.items() if value is not None}
