"""From what the user wrote to a `Config`, with every check that needs no data."""

import os
from collections.abc import Mapping
from dataclasses import fields
from fractions import Fraction
from typing import Any

from lightning_sampling.config import (
    Config,
    HoldOut,
    LanguageModelConfig,
    SourceConfig,
    StageConfig,
    check_dataset,
    is_split_mapping,
    is_stream,
)
from lightning_sampling.errors import SamplingError, brief, listing, suggestion
from lightning_sampling.options import Options, is_target, plain

_OVERFLOW_RULES = ("split", "truncate", "truncate_left", "truncate_middle", "drop", "error")

_OTHER_TRAINERS = {
    "size": "Use max_samples.",
    "train_max_samples": "Use max_samples.",
    "max_val_set": "Use max_val_samples.",
    "val_max_samples": "Use max_val_samples.",
    "probability": "Use weight.",
    "data_files": "Use path.",
    "_target_": "Put a dataset's config under dataset: {_target_: ...}.",
    **{key: f"Put it under load: {{{key}: ...}}." for key in ("name", "revision", "delimiter")},
}


def parse(values: Mapping[str, Any]) -> Config:
    hints = dict.fromkeys(_names(SourceConfig), "Set it on a source.")
    hints |= {key: f"{fix[:-1]} on a source." for key, fix in _OTHER_TRAINERS.items()}
    hints |= dict.fromkeys(_names(LanguageModelConfig), "Put it under lm.")
    options = Options(values, "", _names(Config), hints)
    sources = _sources(options)
    config = Config(
        sources=sources,
        batch_size=options.whole("batch_size", least=1) or 1,
        eval_batch_size=options.whole("eval_batch_size", least=1),
        seed=options.whole("seed", least=None) or 0,
        split_seed=options.whole("split_seed", least=None) or 0,
        shuffle=options.flag("shuffle") is not False,
        epoch_size=options.whole("epoch_size", least=1),
        temperature=options.number("temperature", least=Fraction(1, 100)),
        schedule=_schedule(options, sources),
        weigh_by=options.choice("weigh_by", "samples", "tokens", "trained_tokens"),
        batching=options.choice("batching", "mixed", "per_source"),
        drop_last=bool(options.flag("drop_last")),
        eval_loaders=options.choice("eval_loaders", "combined", "per_source"),
        on_mismatch=options.choice("on_mismatch", "error", "next_epoch"),
        lm=_language_model(options.get("lm")) if "lm" in options else None,
        collate_fn=options.function("collate_fn"),
        num_workers=options.whole("num_workers") or 0,
        pin_memory=bool(options.flag("pin_memory")),
        persistent_workers=options.flag("persistent_workers"),
        prefetch_factor=options.whole("prefetch_factor", least=1),
    )
    for key in ("persistent_workers", "prefetch_factor"):
        if options.get(key) and not config.num_workers:
            options.fail(key, "needs workers. Set num_workers to 1 or more, or remove it.")
    _check_weights(config, options)
    for source in sources.values():
        if source.as_chat and not (config.lm and config.lm.tokenizer is not None):
            raise SamplingError(
                f"{source.where}.as_chat: True needs a tokenizer. Set lm.tokenizer, or remove it."
            )
        if source.collate_fn is not None and config.batching == "mixed":
            raise SamplingError(
                f"{source.where}.collate_fn: {brief(source.collate_fn)} cannot collate a batch "
                "that mixes sources. Set batching: per_source, or use the module's collate_fn."
            )
        if (source.shuffle_buffer or 0) > 1 and not config.shuffle:
            raise SamplingError(
                f"{source.where}.shuffle_buffer: {source.shuffle_buffer} conflicts with "
                "shuffle: false. Remove one of them."
            )
    return config


def _names(config_class: type) -> list[str]:
    return [field.name for field in fields(config_class) if field.name != "name"]


def _sources(options: Options) -> dict[str, SourceConfig]:
    given = options.get("sources", {})
    if not isinstance(given, Mapping):
        options.fail("sources", "is not a mapping. Name each source: {web: {path: web.jsonl}}.")
    for name in given:
        if not isinstance(name, str) or not name:
            raise SamplingError(f"sources: {name!r} is not a name. Use a non-empty string.")
    sources = {
        name: _source(name, given[name]) for name in sorted(given) if given[name] is not None
    }
    if not sources:
        options.fail("sources", "has no source. Add one, such as {web: {path: web.jsonl}}.")
    return sources


def _source(name: str, value: Any) -> SourceConfig:
    where = f"sources.{name}"
    value = plain(value, where)
    if _is_paths(value):
        value = {"path": value}
    elif not isinstance(value, Mapping) or type(value).__name__.endswith("DatasetDict"):
        value = {"dataset": value}
    options = Options(value, where, _names(SourceConfig), _OTHER_TRAINERS)
    if "path" in options:
        options.refuse(["dataset"], "conflicts with path. Keep one of them.")
        options.refuse(["self_sharding"], "only applies to an iterable dataset. Remove it.")
    elif "dataset" in options:
        if options.get("load"):
            options.fail("load", "only applies to a path. Pass these to the dataset itself.")
    else:
        raise SamplingError(f"{where}: has no data. Give it a path or a dataset.")
    if not isinstance(options.get("load", {}), Mapping):
        options.fail("load", "is not a mapping. Write it as {delimiter: ';'}.")
    if "filter" not in options and "map" not in options:
        options.refuse(["num_proc"], "has no filter or map to run. Remove it.")

    as_fraction = f" of rows. For a part of the source, use fraction: {options.get('max_samples')}."
    source = SourceConfig(
        name=name,
        path=_path(options),
        dataset=_dataset(options),
        load=options.get("load", {}),
        split=None if options.is_null("split") else options.text("split") or "train",
        streaming=options.flag("streaming"),
        num_rows=options.whole("num_rows", least=1),
        shuffle_buffer=options.whole("shuffle_buffer"),
        self_sharding=options.flag("self_sharding") or None,
        limit=options.cap("limit"),
        filter=options.function("filter"),
        map=options.function("map"),
        num_proc=options.whole("num_proc", least=1),
        transform=options.function("transform"),
        fields=_fields(options),
        as_chat=bool(options.flag("as_chat")),
        collate_fn=options.function("collate_fn"),
        val_split=_hold_out(options, "val_split"),
        test_split=_hold_out(options, "test_split"),
        max_val_samples=options.cap("max_val_samples"),
        max_test_samples=options.cap("max_test_samples"),
        fraction=options.number("fraction"),
        max_samples=options.cap("max_samples", fix=as_fraction),
        weight=options.number("weight"),
        resample=options.choice("resample", "rotate", "random", "never"),
    )
    _check_splits(source, options)
    if source.path is not None:
        source.check_kind(bool(source.streaming))
    elif not isinstance(source.dataset, Mapping):
        source.check_kind(is_stream(source.dataset))
    return source


def _is_paths(value: object) -> bool:
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, str | os.PathLike) and item != "" for item in items)


def _path(options: Options) -> dict[str, list[str]] | list[str] | None:
    def paths(value: Any) -> list[str]:
        value = plain(value, options.where("path"))
        if not _is_paths(value):
            options.fail("path", "is not a path. Give one, a list, or a mapping from split names.")
        return [os.fspath(item) for item in (value if isinstance(value, list | tuple) else [value])]

    value = options.get("path")
    if isinstance(value, Mapping) and value:
        return {str(split): paths(own) for split, own in value.items()}
    return None if value is None else paths(value)


def _dataset(options: Options) -> Any:
    value, where = options.get("dataset"), options.where("dataset")
    if is_split_mapping(value):
        value = {str(split): plain(own, where) for split, own in value.items()}
        for split, own in value.items():
            if not is_target(own):
                check_dataset(own, f"{where}.{split}")
    elif value is not None and not is_target(value):
        check_dataset(value, where)
    return value


def _fields(options: Options) -> dict[str, str | int] | None:
    value = options.get("fields")
    if value is None:
        return None
    if not (isinstance(value, Mapping) and value) or not all(
        isinstance(key, str) and type(column) in (str, int) for key, column in value.items()
    ):
        options.fail("fields", "does not map batch keys to columns. Write it as {text: question}.")
    return dict(value)


def _hold_out(options: Options, key: str) -> HoldOut:
    value = options.get(key)
    if isinstance(value, str) and value and not value[0].isdigit() and value[0] not in "+-.":
        return value
    number = options.number(key)
    if not number or number < 1:
        return number or None
    if number == 1 and isinstance(value, float):
        options.fail(key, "could mean one row or all. Use 1 for one row, or split: null for all.")
    return options.whole(key, fix=" of rows. Use a share below 1, a whole number or a split name.")


def _check_splits(source: SourceConfig, options: Options) -> None:
    for part in ("val", "test"):
        split, cap = source.hold_out(part)
        if split is not None and split == source.split:
            options.fail(f"{part}_split", "is also the training split. Name another, or a share.")
        implied = source.split is None and part == "val" and source.test_split is None
        if cap is not None and options.get(f"{part}_split") is None and not implied:
            options.fail(f"max_{part}_samples", f"has no rows to cap. Set {part}_split too.")
    shares = [own for own in (source.val_split, source.test_split) if isinstance(own, Fraction)]
    if sum(shares) >= 1 and source.split is not None:
        options.fail("test_split", "and val_split leave no rows to train on. Lower them.")
    if source.split is None:
        given = [key for key in ("fraction", "max_samples", "weight") if getattr(source, key)]
        options.refuse(given, "conflicts with split: null, which is never trained on. Remove it.")


def _schedule(options: Options, sources: Mapping[str, SourceConfig]) -> tuple[StageConfig, ...]:
    given = options.get("schedule", [])
    if not isinstance(given, list | tuple):
        options.fail("schedule", "is not a list. Write [{from_epoch: 2, weights: {web: 1}}].")
    stages: list[StageConfig] = []
    for number, value in enumerate(given):
        own = Options(value, f"schedule.{number}", _names(StageConfig))
        if ("from_epoch" in own) == ("from_sample" in own):
            raise SamplingError(
                f"schedule.{number}: {brief(value)} needs either from_epoch or from_sample."
            )
        named = own.get("weights")
        if not (isinstance(named, Mapping) and named):
            own.fail("weights", "does not map sources to weights. Write it as {web: 1}.")
        removed = {name for name, source in options.get("sources").items() if source is None}
        named = {name: weight for name, weight in named.items() if name not in removed}
        for name in named:
            if name not in sources or sources[name].split is None:
                trained = [key for key, source in sources.items() if source.split]
                own.fail(
                    "weights", f"names {name}, no training source. {suggestion(name, trained)}"
                )
        weights = Options(named, own.where("weights"), sources)
        stage = StageConfig(
            from_epoch=own.whole("from_epoch"),
            from_sample=own.whole("from_sample"),
            weights={
                name: weight for name in named if (weight := weights.number(name)) is not None
            },
        )
        key = "from_epoch" if "from_epoch" in own else "from_sample"
        if any(
            getattr(other, key) is not None and other.start(1) >= stage.start(1) for other in stages
        ):
            own.fail(key, "is not after the stages before it. List them in the order they start.")
        stages.append(stage)
    return tuple(stages)


def _check_weights(config: Config, options: Options) -> None:
    trained = [source for source in config.sources.values() if not source.is_off]
    weighted = [source.name for source in trained if source.weight is not None]
    # Zero turns a source off, and so does not oblige the others to have a weight.
    missing = [source.name for source in trained if source.weight is None]
    positive = [source.name for source in trained if source.weight]
    if config.temperature and (positive or (config.schedule and not config.schedule[0].start(1))):
        options.fail(
            "temperature",
            f"conflicts with the weights of {listing(positive or config.schedule[0].weights)}. "
            "Use weights or temperature, not both.",
        )
    if config.weigh_by != "samples":
        if config.lm is None:
            options.fail("weigh_by", "needs lm, which makes the tokens. Set lm, or remove it.")
        if not (positive or config.temperature or config.schedule):
            options.fail("weigh_by", "has no weights to apply to. Give each source a weight.")
    if positive and missing:
        raise SamplingError(
            f"sources.{missing[0]}.weight: is missing. There is a weight on {listing(weighted)} "
            f"but not on {listing(missing)}. Give every source a weight, or none."
        )
    if config.schedule and (unset := [n for n in missing if n not in config.schedule[0].weights]):
        raise SamplingError(
            f"schedule.0.weights: leaves out {listing(unset)}, with no weight to keep. Name every "
            "source in the first stage, or give every source a weight."
        )


def _language_model(value: Any) -> LanguageModelConfig:
    hints = {"max_seq_len": "Use max_length.", "truncation": "Use overflow."}
    hints |= {"chat_template_kwargs": "Use template_args.", "as_chat": "Set it on a source."}
    options = Options(value, "lm", _names(LanguageModelConfig), hints)
    max_length = options.whole("max_length", least=2)
    if max_length is None:
        options.fail("max_length", "is not a length. Set the tokens per row, such as 2048.")
    tokenizer = options.get("tokenizer")
    tokenizer = os.fspath(tokenizer) if isinstance(tokenizer, os.PathLike) else tokenizer
    if tokenizer != "none":
        if not (isinstance(tokenizer, str | None) or callable(tokenizer) or is_target(tokenizer)):
            options.fail("tokenizer", "is no tokenizer. Give a name, a folder, an object or bytes.")
    if tokenizer in (None, "none", "bytes"):
        given = [
            key for key in ("chat_template", "template_args", "stop_token") if options.get(key)
        ]
        options.refuse(given, "needs a transformers tokenizer. Set lm.tokenizer to one.")
    template = options.get("chat_template")
    if not isinstance(options.get("template_args", {}), Mapping):
        options.fail("template_args", "is not a mapping. Write it as {enable_thinking: false}.")
    varlen = options.get("varlen", "auto")
    if not (varlen == "auto" or isinstance(varlen, bool)):
        options.fail("varlen", "is not a choice. Use auto, true or false.")
    return LanguageModelConfig(
        tokenizer=None if tokenizer == "none" else tokenizer,
        max_length=max_length,
        packing=options.choice("packing", "none", "concat", "best_fit"),
        overflow=options.choice("overflow", *_OVERFLOW_RULES) if "overflow" in options else None,
        pad_id=options.whole("pad_id"),
        pad_side=options.choice("pad_side", "right", "left"),
        pad_to_multiple_of=options.whole("pad_to_multiple_of", least=1) or 1,
        chat_template=(
            os.fspath(template)
            if isinstance(template, os.PathLike)
            else options.text("chat_template")
        ),
        template_args=dict(options.get("template_args", {})),
        stop_token=options.text("stop_token"),
        varlen=None if varlen == "auto" else varlen,
    )
