"""A preview's figures as text for 80 columns, and as HTML."""

import html
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning_sampling.errors import listing, printable
from lightning_sampling.lm.notes import noted

WIDTH = 80
_MOST_NOTES, _MOST_PARTITIONS = 8, 10

Figures = Mapping[str, Any]
Table = list[list[str]]


def as_text(figures: Figures, most: int | None = None) -> str:
    """`most` keeps to the sources with the largest shares."""
    sources = (figures := _folded(figures))["sources"]
    if most is not None and len(sources) > most:
        largest = set(sorted(sources, key=lambda name: -sources[name]["samples"])[:most])
        rest = (
            f"{len(sources) - most:,} smaller sources are not shown; data.preview() has them all."
        )
        sources = {name: source for name, source in sources.items() if name in largest}
        figures = {**figures, "sources": sources, "notes": [rest, *figures["notes"]]}
    blocks = [_wrapped(_headline(figures)), *map(_aligned, _tables(figures))]
    if notes := _notes(figures):
        blocks.append("\n".join(_wrapped(note, "- ") for note in notes))
    return "\n\n".join(blocks)


def as_html(figures: Figures) -> str:
    figures = _folded(figures)
    return html_page(_headline(figures), _tables(figures), _notes(figures))


def _folded(figures: Figures) -> Figures:
    """Each partitioned source, and under it its partitions: of many, the largest and smallest."""
    sources, notes = dict(figures["sources"]), []
    for name, whole in figures["partitioned"].items():
        by_size = sorted(whole["partitions"], key=lambda part: -sources[part]["rows"])
        hidden = by_size[_MOST_PARTITIONS // 2 : -_MOST_PARTITIONS // 2]
        for part in by_size:
            sources[part] = {**sources[part], "is_partition": True}
        for part in hidden:
            del sources[part]
        sources[name] = whole
        notes += [
            f"{name} has {len(by_size):,} partitions. These are its largest and smallest, and "
            "to_dict() has them all."
        ] * bool(hidden)
    return {**figures, "sources": dict(sorted(sources.items())), "notes": notes + figures["notes"]}


def html_page(headline: str, tables: list[Table], notes: list[str]) -> str:
    def element(tag: str, text: str) -> str:
        return f"<{tag}>{escaped(text)}</{tag}>"

    elements = [element("p", headline)]
    for header, *rows in tables:
        lines = ["".join(element("th", cell) for cell in header)]
        lines += ["".join(element("td", cell) for cell in row) for row in rows]
        elements.append("<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>")
    if notes:
        elements.append("<ul>" + "".join(element("li", note) for note in notes) + "</ul>")
    return "<div>" + "\n".join(elements) + "</div>"


def escaped(text: str) -> str:
    # In a notebook, MathJax would typeset whatever stands between two dollar signs.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def losses(tally: Mapping[str, Any]) -> list[str]:
    untrainable = tally["untrainable_documents"] - tally["long_prompt_documents"]
    tally = Counter({**tally, "untrainable_documents": untrainable})
    wordings = {
        "truncated_documents": "documents truncated: {truncated_documents:,}",
        "truncated_tokens": "tokens truncated: {truncated_tokens:,}",
        "dropped_documents": "documents too long: {dropped_documents:,}",
        "untrainable_documents": "documents with nothing to train on: {untrainable_documents:,}",
        "long_prompt_documents": (
            "documents or pairs whose prompt is too long to leave room for an answer "
            "(lm.overflow: truncate_left keeps them): {long_prompt_documents:,}"
        ),
        "dropped_tokens": "tokens dropped: {dropped_tokens:,}",
        "bad_documents": "rows that could not be encoded: {bad_documents:,}",
        "empty_documents": "empty rows: {empty_documents:,}",
        "tail_tokens": "tokens in the short last sequence: {tail_tokens:,}",
    }
    return [wording.format_map(tally) for key, wording in wordings.items() if tally[key]]


def sentence(items: list[str]) -> str:
    text = "; ".join(items)
    return f"{text[0].upper()}{text[1:]}."


def _headline(figures: Figures) -> str:
    ranks = f"{figures['world_size']:,} rank{'s' * (figures['world_size'] > 1)}"
    most = (figures["bucketing"] or {}).get("max_total")
    size = f"max_total {most:,.12g}" if most else f"batch size {figures['batch_size']:,}"
    return (
        f"Epoch {figures['epoch']}: {figures['epoch_size']:,} samples in {figures['steps']:,} "
        f"steps on {ranks}, {size}, seed {figures['seed']}"
    )


def _tables(figures: Figures) -> list[Table]:
    mix = [["source", "rows", "held out", "samples", "share", "repeats", "all seen"]]
    packed = [["source", "documents", "tokens", "sequences", "fill", "truncated", "dropped"]]
    shares = [["source", "share of samples", "of tokens", "of trained tokens"]]
    for name, source in figures["sources"].items():
        epochs = source["epochs_to_see_all"]
        is_fixed = source["resample"] == "never" and 0 < (source["repeats"] or 0) < 1
        unseen = "never" if is_fixed or source["is_never_trained"] else "-"
        mix.append([
            name,
            "stream" if source["is_stream"] and source["rows"] is None else _number(source["rows"]),
            _number(source["val_rows"] + source["test_rows"]),
            _number(source["samples"]),
            f"{source['share']:.1%}",
            "-" if source["repeats"] is None else f"{source['repeats']:.3g}x",
            f"{_number(epochs)} epoch{'s' * (epochs > 1)}" if epochs else unseen,
        ])  # fmt: skip
        if (tally := source.get("lm", {}).get("train")) and tally["documents"]:
            packed.append([
                name,
                *(_number(tally[key]) for key in ("documents", "tokens", "rows")),
                "-" if tally["fill"] is None else f"{tally['fill']:.2%}",
                _number(tally["truncated_tokens"]),
                _number(tally["dropped_tokens"] + tally["tail_tokens"]),
            ])  # fmt: skip
        if source["samples"] and source.get("token_share") is not None:
            keys, about = ("token_share", "trained_token_share"), "~" * source["is_stream"]
            shares.append(
                [name, f"{source['share']:.1%}", *(f"{about}{source[k]:.1%}" for k in keys)]
            )
    return [mix, *[packed] * (len(packed) > 1), *[shares] * (len(shares) > 2)]


def _notes(figures: Figures) -> list[str]:
    notes, stages = _first(figures["notes"], "notes"), []
    for stage in figures["stages"][1:]:
        epoch, offset, size = stage["epoch"], stage["position"], sum(stage["counts"].values())
        shares = (f"{name} {n / size:.0%}" for name, n in stage["counts"].items())
        start = f"epoch {epoch}" + (f", sample {offset:,}" if offset else "")
        stages.append(f"From {start}: {listing(shares, 8)}.")
    notes += _first(stages, "stages")
    if sizes := figures["batch_sizes"]:
        notes.append(f"Samples in a rank's batch: {listing(f'{n} {sizes[n]:,}' for n in sizes)}.")
    if bucketing := figures["bucketing"]:
        notes.append(
            "Bucketed in windows of {window:,}. Over {samples:,} samples, padding is {padding:.1%} "
            "and a rank's batch has {fewest_rows:,} to {most_rows:,} samples.".format_map(bucketing)
        )
    if figures["left_out_samples"]:
        notes.append(
            f"Samples left out, in a last batch that is too short: {figures['left_out_samples']:,}."
        )
    for name, source in figures["sources"].items():
        if "is_partition" in source:
            continue
        notes += [f"In {name}. {note}" for note in source["notes"]]
        items = [f"{reason}: {count:,}" for reason, count in source["unused"].items()]
        if source["unshared_columns"]:
            items.append(f"columns that other sources lack: {listing(source['unshared_columns'])}")
        lists = {name: items}
        for role, tally in source.get("lm", {}).items():
            label = " so far" * source["is_stream"] if role == "train" else f"'s {role} rows"
            if role == "opening":
                if source["lm"].get("train", {}).get("documents"):
                    continue
                label = f"'s first {tally['documents']:,} rows"
            lists.setdefault(name + label, []).extend(losses(tally))
            if remarks := noted(tally):
                notes.append(f"In {name}{label}: {'; '.join(remarks)}.")
        notes += [f"Left out of {key}. {sentence(items)}" for key, items in lists.items() if items]
    return notes


def _first(notes: list[str], kind: str) -> list[str]:
    rest = len(notes) - _MOST_NOTES
    return notes[:_MOST_NOTES] + [f"{rest:,} more {kind} are in to_dict()."] * (rest > 0)


def _number(value: int | None) -> str:
    """Exact while that fits ten columns."""
    if value is None:
        return "-"
    for unit, size in (("P", 10**15), ("T", 10**12), ("B", 10**9), ("M", 10**6)):
        if value >= max(size, 10**8):
            return f"{value / size:.4g}{unit}"
    return f"{value:,}"


def _cells(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in list(zip(*table, strict=True))[1:]]
    rests = ["".join(f"  {c:>{w}}" for c, w in zip(row[1:], widths, strict=True)) for row in table]
    names = [_shortened(printable(row[0]), WIDTH - len(rests[0])) for row in table]
    width = max(map(_cells, names))
    return "\n".join(n + " " * (width - _cells(n)) + r for n, r in zip(names, rests, strict=True))


def _shortened(name: str, room: int) -> str:
    """Cut from the middle, since names in a family tend to differ at one end."""
    keep, short = min(len(name), room), name
    while _cells(short) > room and keep:
        keep -= 1
        short = f"{name[: keep - keep // 2]}~{name[len(name) - keep // 2 :]}"
    return short


def _wrapped(text: str, bullet: str = "") -> str:
    text = printable(text)
    width = WIDTH if _cells(text) == len(text) else WIDTH // 2
    return textwrap.fill(text, width, initial_indent=bullet, subsequent_indent=" " * len(bullet))
