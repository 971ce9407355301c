"""What a worker or a rank that is not forked is sent, by the option that it came from."""

from collections.abc import Iterable
from functools import partial
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import MethodType, SimpleNamespace
from typing import Any

from lightning_sampling.config.module import Config
from lightning_sampling.sources.parcel import Parcel, Receiver, Secrets, Titled, title
from lightning_sampling.sources.source import Source

_WORKER = Receiver("a worker", "set num_workers: 0")
_RANK = Receiver("a rank", 'use strategy="ddp", which runs the script again in each rank')


def parts_of(sources: Iterable[Source], config: Config) -> Titled:
    """What may keep these sources from a worker."""
    parts = []
    for source in sources:
        given = _objects(config) | config.sources[source.whole].objects
        for key, value in source.by_option().items():
            # The source's own option, or else the module's.
            if option := next(
                (o for o in (f"sources.{source.whole}.{key}", key) if o in given), None
            ):
                parts.append((title(option, given[option]), value))
        parts.append((f"{source.where}: its data", source))
    return parts


def for_worker(reader: Any, parts: Titled) -> tuple[Any, ...]:
    """A reduction, for `multiprocessing`."""
    return Parcel([*parts, ("sources: their reader", reader)], _WORKER).__reduce__()


def state_for_rank(module: object, config: Config) -> dict[str, Any]:
    """The `__getstate__` of the module that holds a config.

    The module and its Trainer refer to each other, so it cannot go in a parcel. Its options are
    tried beforehand instead.
    """
    if get_spawning_popen() is None:
        return vars(module)
    given = _objects(config)
    for source in config.sources.values():
        given |= source.objects
    _RANK.dump([(title(option, value), value) for option, value in given.items()], _Trial(module))
    return {"_secrets": Secrets(), **vars(module)}


class _Trial(ForkingPickler):
    """Keeps nothing, and leaves out the module, whose method a function may be."""

    def __init__(self, module: object) -> None:
        super().__init__(SimpleNamespace(write=lambda _: None))
        self._module = module
        # Tensors, pipes and the like: their reducers set a file descriptor aside for the receiver.
        self._shared = self.dispatch_table.keys() - {partial, MethodType}

    def reducer_override(self, obj: Any) -> Any:
        return (tuple, ()) if obj is self._module or type(obj) in self._shared else NotImplemented


def _objects(config: Config) -> dict[str, Any]:
    """As `SourceConfig.objects`, of the module's own options."""
    given = {key: getattr(config, key) for key in ("collate_fn", "eval_collate_fn")}
    given["lm.tokenizer"] = config.lm and config.lm.tokenizer
    return {option: value for option, value in given.items() if value is not None}
