"""The module's options, with every check that needs no data."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from lightning_sampling.config.batch_rules import (
    ClassBatchesConfig,
    check_batch_rules,
    read_class_batches,
    read_distinct_by,
)
from lightning_sampling.config.batches import BucketingConfig, check_batches, read_bucketing
from lightning_sampling.config.datasets import is_stream
from lightning_sampling.config.executor import GivenExecutor, read_executor
from lightning_sampling.config.groups import GroupConfig, Member, read_sources
from lightning_sampling.config.lm import LanguageModelConfig, check_prompt_options, read_lm
from lightning_sampling.config.options import Options, choice, option, option_names, to_builtin
from lightning_sampling.config.reading import check_reading
from lightning_sampling.config.schedule import (
    SkipConfig,
    StageConfig,
    parent_source,
    read_schedule,
    read_skips,
)
from lightning_sampling.config.source import FOREIGN_OPTION_HINTS, SourceConfig
from lightning_sampling.config.tokens import Tokens, read_count
from lightning_sampling.errors import SamplingError, join_names, short_repr

_BYTE_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d\d?)?) *(?:([KMGT])(i?))?B?", re.I)


def _read_byte_size(options: Options, key: str) -> int:
    if not (match := _BYTE_SIZE.fullmatch(str(options.get(key)))):
        options.fail(key, "is not a size. Give bytes, or one such as 20GB or 512MiB.")
    number, unit, is_binary = match.groups()
    power = " KMGT".index((unit or " ").upper())
    return int(Fraction(number.replace("_", "")) * (1024 if is_binary else 1000) ** power)


def _read_classes(options: Options, key: str) -> dict[str | None, list[str]]:
    """Return the classes' names by batch key. A bare list has the key None."""
    given = options.get(key)
    lists = {str(k): v for k, v in given.items()} if isinstance(given, Mapping) else {None: given}
    by_key: dict[str | None, list[str]] = {}
    for batch_key, listed in lists.items():
        listed = to_builtin(listed, options.where(key))
        listed = listed.tolist() if hasattr(listed, "tolist") else listed
        if not (isinstance(listed, list | tuple | range) and listed):
            options.fail(
                key, "is not a list of names. Write it as [cat, dog], or as {label: [cat, dog]}."
            )
        for name in listed:
            if type(name) not in (str, int):
                options.fail(
                    key, f"holds {short_repr(name)}, which is no name. Put it in quotes in YAML."
                )
        by_key[batch_key] = names = list(map(str, listed))
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            options.fail(key, f"names {join_names(repeated)} twice. Name each class once.")
    return by_key


_MOST_READERS = 2**19
"""A lane's number must fit in a sample's address."""


def _read_stream_layout(module: Options, key: str) -> tuple[int, int]:
    """Return the ranks, and the readers on each. Without workers, a rank is its own reader."""
    options = Options(module.get(key), key, ("ranks", "workers"))
    if "ranks" not in options or "workers" not in options:
        module.fail(key, "needs both ranks and workers. Write it as {ranks: 64, workers: 4}.")
    ranks, workers = options.whole("ranks", least=1) or 1, options.whole("workers") or 1
    if ranks * workers > _MOST_READERS:
        module.fail(key, f"has {ranks * workers:,} readers. Give at most {_MOST_READERS:,}.")
    return ranks, workers


@dataclass(frozen=True, kw_only=True)
class LoaderConfig:
    """The options that may change between one loader and the next."""

    drop_last: bool = option(Options.flag, False)
    num_workers: int = option(Options.whole, 0)
    pin_memory: bool = option(Options.flag, False)
    persistent_workers: bool | None = option(Options.flag)
    prefetch_factor: int | None = option(Options.whole, least=1)


@dataclass(frozen=True, kw_only=True)
class Config(LoaderConfig):
    """All options of the module. docs/options.md says what each means."""

    sources: Mapping[str, SourceConfig] = option(Options.get)
    batch_size: int = option(Options.whole, 1, least=1)
    eval_batch_size: int | None = option(Options.whole, least=1)
    repeat_each: int = option(Options.whole, 1, least=1)
    groups: Mapping[str, GroupConfig] = field(default_factory=dict)
    """The groups, whose members are among `sources` and `groups` under their whole names."""
    seed: int = option(Options.whole, 0, least=None)
    split_seed: int = option(Options.whole, 0, least=None)
    shuffle: bool = option(Options.flag, True)
    epoch_size: int | None = option(read_count, least=1)
    temperature: Fraction | None = option(Options.number, least=Fraction(1, 100))
    schedule: tuple[StageConfig, ...] = option(Options.get)
    """The stages with weights that start at an epoch or a sample, and so are part of the order."""
    size_stages: tuple[StageConfig, ...]
    """The stages with a `batch_size` that start at an epoch or a sample."""
    step_stages: tuple[StageConfig, ...]
    """The stages that start at an optimizer step, where they act as `reweight` would."""
    skip: tuple[SkipConfig, ...] = option(Options.get)
    weigh_by: str = choice("samples", "tokens", "trained_tokens")
    batching: str = choice("mixed", "per_source", "quota")
    bucketing: BucketingConfig | None = option(read_bucketing)
    distinct_by: tuple[str | int, ...] | None = option(read_distinct_by)
    class_batches: ClassBatchesConfig | None = option(read_class_batches)
    eval_loaders: str = choice("combined", "per_source")
    stream_layout: tuple[int, int] | None = option(_read_stream_layout)
    on_mismatch: str = choice("error", "next_epoch", "continue")
    duplicates: str | None = option(Options.choice, choices=("drop", "keep"))
    """None means `drop`, except in a run that began on a release which kept them."""
    classes: Mapping[str | None, list[str]] | None = option(_read_classes)
    lm: LanguageModelConfig | None = option(read_lm)
    collate_fn: Any = option(Options.function)
    eval_collate_fn: Any = option(Options.function)
    executor: GivenExecutor | None = option(read_executor)
    cache_limit: int | None = option(_read_byte_size)

    @property
    def at_steps(self) -> dict[str, int]:
        """The optimizer step of each stage and skip that waits for one, by its config path."""
        stages = {stage.where: stage.from_step or 0 for stage in self.step_stages}
        return stages | {skip.where: skip.at_step for skip in self.skip}

    @property
    def stages(self) -> list[StageConfig]:
        """Each stage of the option `schedule` once, whatever it sets and wherever it starts."""
        stages = *self.schedule, *self.size_stages, *self.step_stages
        return list({stage.where: stage for stage in stages}.values())

    @property
    def stages_with_batch_size(self) -> list[StageConfig]:
        """All stages that set a batch size, wherever they start."""
        return [stage for stage in (*self.size_stages, *self.step_stages) if stage.batch_size]

    @property
    def quotas(self) -> dict[str, int]:
        """Each source's different samples in a rank's batch under `batching: quota`, if any."""
        if self.batching != "quota":
            return {}
        trained = (source for source in self.sources.values() if not source.is_off)
        return {source.name: (source.batch_size or 0) // self.repeat_each for source in trained}

    @property
    def counts_in_tokens(self) -> list[str]:
        """The config paths of the counts that are written in tokens."""
        counts = {"epoch_size": self.epoch_size}
        counts |= {f"{each.where}.max_samples": each.max_samples for each in self.sources.values()}
        for stage in (*self.schedule, *self.size_stages):
            counts[f"{stage.where}.from_sample"] = stage.from_sample
        return [where for where, count in counts.items() if isinstance(count, Tokens)]

    @property
    def has_epochs_in_tokens(self) -> bool:
        """Whether a count in tokens decides how long an epoch is."""
        sizes = [self.epoch_size or source.max_samples for source in self.sources.values()]
        return any(isinstance(size, Tokens) for size in sizes)

    @property
    def needs_mean_lengths(self) -> bool:
        """Whether the counts depend on how many tokens each source's samples have."""
        return self.weigh_by != "samples" or bool(self.counts_in_tokens)

    def members(self, group: GroupConfig | None) -> list[Member]:
        """Return the sources and groups directly in a group, or with None those in no group."""
        path = (*group.groups, group.name) if group else ()
        entries: list[Member] = [*self.sources.values(), *self.groups.values()]
        return [entry for entry in entries if entry.groups == path]

    def lm_of(self, source: SourceConfig) -> LanguageModelConfig | None:
        """Return the module's `lm`, with a source's own options in place of the module's."""
        return self.lm and self.lm.with_own(source.lm)

    def is_packed(self, sources: Iterable[SourceConfig] | None = None) -> bool:
        """Return whether any of some sources, by default of all, packs its documents."""
        options = map(self.lm_of, self.sources.values() if sources is None else sources)
        return any(lm and lm.packing != "none" for lm in options)

    def count_different_samples(self, where: str, batch_size: int) -> int:
        """Return how many different samples a training batch has under `repeat_each`."""
        count, rest = divmod(batch_size, self.repeat_each)
        if rest:
            raise SamplingError(
                f"{where}: {batch_size} is no multiple of repeat_each {self.repeat_each}, whose "
                f"repeats it counts. Use {(count + 1) * self.repeat_each}."
            )
        return count

    @property
    def uses_batch_size(self) -> bool:
        """Whether the module's `batch_size` decides the size of any training batch."""
        if self.bucketing and self.bucketing.max_total:
            return False
        return not all(source.batch_size or source.is_off for source in self.sources.values())

    @property
    def batch_rule(self) -> str | None:
        """The option that sets a rule for what a training batch holds, if one does."""
        return (
            "distinct_by" if self.distinct_by else "class_batches" if self.class_batches else None
        )

    @property
    def has_windows(self) -> bool:
        """Whether training batches are cut from windows of the order."""
        return bool(self.bucketing or self.batch_rule)

    @property
    def may_vary_steps(self) -> bool:
        """Whether epochs may have different numbers of steps, as they do after a repacking."""
        is_cut_unevenly = self.has_windows or self.batching == "per_source"
        return bool(is_cut_unevenly or self.stages_with_batch_size or self.lm)

    def has_collate_fn(self, role: str) -> bool:
        """Return whether a function of the user's collates the mixed batches of a role."""
        return bool(self.collate_fn or (role != "train" and self.eval_collate_fn))

    @property
    def order_kind(self) -> str:
        """The kind of order that the batches are cut from, as a checkpoint names it.

        This is `batching`, except that `per_source` has another order with windows than without.
        """
        is_in_windows = self.batching == "per_source" and self.has_windows
        return "per_source in buckets" if is_in_windows else self.batching

    @property
    def shares_epoch(self) -> bool:
        """Whether counts are shares of `epoch_size`, and not each source's own budget."""
        weighted = any(member.weight for member in self.members(None))
        return bool(weighted or self.temperature or self.schedule or self.epoch_size)


def parse(values: Mapping[str, Any]) -> Config:
    """Check the constructor's arguments and return them as a `Config`. No data is read."""
    hints = dict.fromkeys(option_names(SourceConfig), "Set it on a source.")
    hints |= {key: f"{fix[:-1]} on a source." for key, fix in FOREIGN_OPTION_HINTS.items()}
    hints |= dict.fromkeys(option_names(LanguageModelConfig), "Put it under lm.")
    options = Options(values, "", option_names(Config), hints)
    sources, groups, _ = tree = read_sources(options)
    stages = read_schedule(options, tree)
    planned = [stage for stage in stages if stage.from_step is None]
    config = options.read(
        Config,
        sources=sources,
        groups=groups,
        schedule=tuple(stage for stage in planned if stage.weights or not stage.batch_size),
        size_stages=tuple(stage for stage in planned if stage.batch_size),
        step_stages=tuple(stage for stage in stages if stage.from_step is not None),
        skip=read_skips(options),
    )
    _check_workers(config, options)
    check_batches(options, sources, config.bucketing, config.lm is not None, config.is_packed())
    check_batch_rules(config, options)
    if config.batching == "quota":
        for group in groups.values():
            raise SamplingError(
                f"{group.where}: shares a count by weight, and batching: quota has no weights. "
                "Move its sources out of the group."
            )
    _check_weigh_by(config, options)
    for holder in (None, *groups.values()):
        _check_weights(config, options, holder)
    for source in sources.values():
        _check_source(source, config)
    if config.bucketing and config.bucketing.max_rows:
        config.count_different_samples("bucketing.max_rows", config.bucketing.max_rows)
    if config.uses_batch_size:
        config.count_different_samples("batch_size", config.batch_size)
    for stage in config.stages_with_batch_size:
        _check_stage_size(stage, config)
    if config.counts_in_tokens and not config.lm:
        raise SamplingError(
            f"{config.counts_in_tokens[0]}: is in tokens, which only lm makes. Set lm, or give a "
            "number of samples."
        )
    if config.lm:
        options.refuse(["classes"], "conflicts with lm, whose batches hold tokens. Remove it.")
    if not any(source.on_demand for source in sources.values()):
        options.refuse(["cache_limit"], "only limits sources with on_demand: true. Remove it.")
    return config


def parse_loader(values: Mapping[str, Any]) -> LoaderConfig:
    """Check and return the options that a user may have changed since the constructor."""
    options = Options(values, "", option_names(LoaderConfig))
    _check_workers(config := options.read(LoaderConfig), options)
    return config


def _check_workers(config: LoaderConfig, options: Options) -> None:
    for key in ("persistent_workers", "prefetch_factor"):
        if options.get(key) and not config.num_workers:
            options.fail(key, "needs workers. Set num_workers to 1 or more, or remove it.")


def _check_stage_size(stage: StageConfig, config: Config) -> None:
    where, size = f"{stage.where}.batch_size", stage.batch_size or 0
    if not config.uses_batch_size:
        raise SamplingError(
            f"{where}: {size} would size no batch, since bucketing.max_total or each source's own "
            "batch_size does. Remove one of them."
        )
    config.count_different_samples(where, size)


def _check_source(source: SourceConfig, config: Config) -> None:
    """Raise if a source's options conflict with the module's, or with its way of reading."""
    if source.path is not None or source.on_demand:
        check_reading(source, config, is_stream=bool(source.streaming))
    elif not isinstance(source.dataset, Mapping):
        check_reading(source, config, is_stream=is_stream(source.dataset))
    if source.lm and config.lm is None:
        raise SamplingError(f"{source.where}.lm: needs the module's lm. Set that, or remove it.")
    if lm := config.lm_of(source):
        check_prompt_options(f"{source.where}.lm", lm)
    if source.batch_size and not source.is_off:
        config.count_different_samples(f"{source.where}.batch_size", source.batch_size)
    if source.as_chat and not (config.lm and config.lm.tokenizer is not None):
        raise SamplingError(
            f"{source.where}.as_chat: True needs a tokenizer. Set lm.tokenizer, or remove it."
        )
    work = (source.path, source.filter, source.map, config.lm)
    if source.num_proc and all(given is None for given in work):
        raise SamplingError(
            f"{source.where}.num_proc: {source.num_proc} has no files to convert, no filter or "
            "map to run and nothing to tokenize. Remove it."
        )
    if source.row_weights is not None:
        check_row_weights(f"{source.where}.row_weights", source, config)
    if source.collate_fn is not None and config.batching != "per_source":
        raise SamplingError(
            f"{source.where}.collate_fn: {short_repr(source.collate_fn)} cannot collate a batch "
            "that mixes sources. Set batching: per_source, or use the module's collate_fn."
        )
    for key in ("shuffle_buffer", "shuffle_blocks"):
        if (getattr(source, key) or 0) > 1 and not config.shuffle:
            raise SamplingError(
                f"{source.where}.{key}: {getattr(source, key)} conflicts with shuffle: false. "
                "Remove one of them."
            )


def check_row_weights(where: str, source: SourceConfig, config: Config) -> None:
    """Raise if the other options leave a source's rows no way to have weights."""
    if config.is_packed([source]):
        raise SamplingError(
            f"{where}: cannot weigh rows that are packed together. Set lm.packing: none, on the "
            "module or on this source."
        )
    if config.class_batches:
        raise SamplingError(
            f"{where}: conflicts with class_batches, which draws all classes evenly. Keep one."
        )


def _check_weigh_by(config: Config, options: Options) -> None:
    if config.weigh_by == "samples":
        return
    if config.lm is None:
        options.fail("weigh_by", "needs lm, which makes the tokens. Set lm, or remove it.")
    if config.weigh_by == "trained_tokens" and config.lm.prompts_only:
        options.fail("weigh_by", "has none to count under lm.prompts_only. Use tokens.")
    sources = [source for source in config.sources.values() if not source.is_off]
    has_shares = (
        config.temperature
        or config.schedule
        or any(stage.weights for stage in config.step_stages)
        or any(source.weight or source.partition_by is not None for source in sources)
        or any(group.weight or group.temperature for group in config.groups.values())
    )
    if not has_shares:
        options.fail("weigh_by", "has no weights to apply to. Give each source a weight.")


def _check_weights(config: Config, options: Options, group: GroupConfig | None) -> None:
    """Raise unless each member of a group, or of the module, gets one share.

    That share may come from a weight, the temperature or a stage.
    """
    members = {member.name: member for member in config.members(group)}
    trained = [member for member in members.values() if not member.is_off]
    weighted = [member.name for member in trained if member.weight is not None]
    # Zero turns a source off, and so does not oblige the others to have a weight.
    missing = [member.name for member in trained if member.weight is None]
    positive = [member.name for member in trained if member.weight]

    def named_by(stage: StageConfig) -> set[str]:
        owners = (config.groups.get(n) or parent_source(n, config.sources) for n in stage.weights)
        return {owner.name for owner in owners if owner and owner.name in members}

    first_stages = [stage for stage in config.schedule if named_by(stage)][:1]
    starts_with_stage = bool(first_stages) and first_stages[0].from_sample == 0
    if (temperature := (group or config).temperature) and (positive or starts_with_stage):
        names = join_names(positive or sorted(named_by(first_stages[0])))
        problem = f"conflicts with the weights of {names}. Use weights or temperature, not both."
        if group is None:
            options.fail("temperature", problem)
        raise SamplingError(f"{group.where}.temperature: {float(temperature):g} {problem}")
    if positive and missing:
        raise SamplingError(
            f"{members[missing[0]].where}.weight: is missing. There is a weight on "
            f"{join_names(weighted)} but not on {join_names(missing)}. Give every source a weight, "
            "or none."
        )
    # Which kind of stage comes first is not known in advance, unless one starts the run.
    if not starts_with_stage:
        first_stages += [stage for stage in config.step_stages if named_by(stage)][:1]
    for stage in first_stages:
        if unset := sorted(set(missing) - named_by(stage)):
            raise SamplingError(
                f"{stage.where}.weights: leaves out {join_names(unset)}, with no weight to keep. "
                "Name every source in the first stage, or give every source a weight."
            )
