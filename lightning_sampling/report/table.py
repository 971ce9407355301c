"""Format a preview's figures as text for 80 columns, and as HTML.

Source names and notes come from users' data. Both formats show them as plain text: control
characters are spelled out, and nothing in them is read as markup or as a number.
"""

import html
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from lightning_sampling.errors import escape_controls, join_names
from lightning_sampling.lm.row_warnings import describe_warnings

WIDTH = 80
_COLUMN_GAP = 2
_MAX_NOTES, _MAX_PARTITIONS = 8, 10
_MAX_STAGES, _MAX_STAGE_COLUMNS = 8, 5

Figures = Mapping[str, Any]
"""The result of `Preview.to_dict`, or a part of it."""
Table = list[list[str]]
"""Rows of cells. The first row is the header."""


def format_preview_text(figures: Figures, max_sources: int | None = None) -> str:
    """Return a preview as text. With `max_sources`, only the largest shares are listed."""
    figures = _group_partitions(figures)
    if max_sources is not None:
        figures = _keep_largest_sources(figures, max_sources)
    blocks = [_wrap(_make_headline(figures)), *map(_draw_table, _make_tables(figures))]
    if notes := _make_notes(figures):
        blocks.append("\n".join(_wrap(note, "- ") for note in notes))
    return "\n\n".join(blocks)


def format_preview_html(figures: Figures) -> str:
    """Return a preview as HTML."""
    figures = _group_partitions(figures)
    return format_html_page(_make_headline(figures), _make_tables(figures), _make_notes(figures))


def format_html_page(headline: str, tables: list[Table], notes: list[str]) -> str:
    """Return a headline, tables and a list of notes as one HTML element."""

    def element(tag: str, text: str) -> str:
        return f"<{tag}>{escape_html(text)}</{tag}>"

    elements = [element("p", headline)]
    for header, *rows in tables:
        lines = ["".join(element("th", cell) for cell in header)]
        lines += ["".join(element("td", cell) for cell in row) for row in rows]
        elements.append("<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>")
    if notes:
        elements.append("<ul>" + "".join(element("li", note) for note in notes) + "</ul>")
    return "<div>" + "\n".join(elements) + "</div>"


def escape_html(text: str) -> str:
    """Return HTML that shows a text as it is."""
    # In a notebook, MathJax would typeset whatever stands between two dollar signs.
    return html.escape(escape_controls(text)).replace("$", "<span>$</span>")


def describe_left_out(stats: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each kind of document or token that tokenizing and packing left out."""
    # Documents with too long a prompt are among the untrainable ones, but get their own phrase.
    untrainable = stats["untrainable_documents"] - stats["long_prompt_documents"]
    counts = Counter({**stats, "untrainable_documents": untrainable})
    labels = {
        "truncated_documents": "documents truncated",
        "truncated_tokens": "tokens truncated",
        "dropped_documents": "documents too long",
        "untrainable_documents": "documents with nothing to train on",
        "long_prompt_documents": (
            "documents or pairs whose prompt is too long to leave room for an answer "
            "(lm.overflow: truncate_left keeps them)"
        ),
        "tied_pairs": "pairs whose answers are the same once truncated",
        "dropped_tokens": "tokens dropped",
        "bad_documents": "rows that could not be encoded",
        "empty_documents": "empty rows",
        "tail_tokens": "tokens in the short last sequence",
    }
    return [f"{label}: {counts[key]:,}" for key, label in labels.items() if counts[key]]


def join_sentence(phrases: list[str]) -> str:
    """Join one or more phrases into a sentence."""
    text = "; ".join(phrases)
    return f"{text[0].upper()}{text[1:]}."


def _group_partitions(figures: Figures) -> Figures:
    """List each group and partitioned source among the sources, followed by what it holds.

    Of many partitions, only the largest and the smallest are kept.
    """
    sources, notes = dict(figures["sources"]), []
    sources |= {name: {**group, "is_described": True} for name, group in figures["groups"].items()}
    for name, parent in figures["partitioned"].items():
        by_size = sorted(parent["partitions"], key=lambda partition: -sources[partition]["rows"])
        for partition in by_size:
            sources[partition] = {**sources[partition], "is_described": True}
        sources[name] = parent
        if hidden := by_size[_MAX_PARTITIONS // 2 : -_MAX_PARTITIONS // 2]:
            for partition in hidden:
                del sources[partition]
            notes.append(
                f"{name} has {len(by_size):,} partitions. These are its largest and smallest, and "
                "to_dict() has them all."
            )
    return {**figures, "sources": dict(sorted(sources.items())), "notes": notes + figures["notes"]}


def _keep_largest_sources(figures: Figures, count: int) -> Figures:
    sources = figures["sources"]
    if len(sources) <= count:
        return figures
    largest = set(sorted(sources, key=lambda name: -sources[name]["samples"])[:count])
    note = f"{len(sources) - count:,} smaller sources are not shown; data.preview() has them all."
    kept = {name: source for name, source in sources.items() if name in largest}
    return {**figures, "sources": kept, "notes": [note, *figures["notes"]]}


def _make_headline(figures: Figures) -> str:
    ranks = "1 rank" if figures["world_size"] == 1 else f"{figures['world_size']:,} ranks"
    max_total = (figures["bucketing"] or {}).get("max_total")
    size = f"max_total {max_total:,.12g}" if max_total else f"batch size {figures['batch_size']:,}"
    return (
        f"Epoch {figures['epoch']}: {figures['epoch_size']:,} samples in {figures['steps']:,} "
        f"steps on {ranks}, {size}, seed {figures['seed']}"
    )


def _make_tables(figures: Figures) -> list[Table]:
    """Return the table of the mixture, and under `lm` those of packing and of token shares."""
    mixture = [["source", "rows", "held out", "samples", "share", "repeats", "all seen"]]
    packing = [["source", "documents", "tokens", "sequences", "fill", "truncated", "dropped"]]
    shares = [["source", "share of samples", "of tokens", "of trained tokens"]]
    for name, source in figures["sources"].items():
        mixture.append([name, *_format_mixture_cells(source)])
        if (stats := source.get("lm", {}).get("train")) and stats["documents"]:
            packing.append([name, *_format_packing_cells(stats)])
        if source["samples"] and source.get("token_share") is not None:
            shares.append([name, *_format_share_cells(source)])
    tables = [mixture]
    if len(packing) > 1:
        tables.append(packing)
    if len(shares) > 2:  # A single source has 100% of everything.
        tables.append(shares)
    if figures["run"]:
        tables += _make_run_tables(figures)
    return tables


def _make_run_tables(figures: Figures) -> list[Table]:
    """Return the table of a run's stages, and that of each source's repeats in them."""
    run, has_batch_size = figures["run"], not (figures["bucketing"] or {}).get("max_total")
    parts = {f"stage {n}": stage for n, stage in enumerate(run["stages"][:_MAX_STAGES], 1)}
    parts["whole run" if run["is_whole"] and not run["from_step"] else "together"] = run
    unit = "samples" if run["tokens"] is None else "tokens"
    stages = [["run", "from step", "steps", "batch size", unit]]
    for label, part in parts.items():
        size = part.get("batch_size") if has_batch_size else None
        amount = sum(part["counts"].values()) if run["tokens"] is None else part["tokens"]
        stages.append(
            [label, *map(_format_count, (part["from_step"], part["steps"], size, amount))]
        )
    columns = dict(list(parts.items())[:-1][:_MAX_STAGE_COLUMNS] + list(parts.items())[-1:])
    repeats = [["repeats", *columns]]
    for name in figures["sources"]:
        if run["repeats"].get(name) is not None:
            repeats.append([name, *(f"{part['repeats'][name]:.3g}x" for part in columns.values())])
    return [stages, repeats] if len(repeats) > 1 else [stages]


def _format_mixture_cells(source: Figures) -> list[str]:
    has_fixed_subset = source["resample"] == "never" and 0 < (source["repeats"] or 0) < 1
    if epochs := source["epochs_to_see_all"]:
        all_seen = "1 epoch" if epochs == 1 else f"{_format_count(epochs)} epochs"
    else:
        all_seen = "never" if has_fixed_subset or source["is_never_trained"] else "-"
    has_unknown_length = source["is_stream"] and source["rows"] is None
    return [
        "stream" if has_unknown_length else _format_count(source["rows"]),
        _format_count(source["val_rows"] + source["test_rows"]),
        _format_count(source["samples"]),
        f"{source['share']:.1%}",
        "-" if source["repeats"] is None else f"{source['repeats']:.3g}x",
        all_seen,
    ]


def _format_packing_cells(stats: Figures) -> list[str]:
    return [
        *(_format_count(stats[key]) for key in ("documents", "tokens", "rows")),
        "-" if stats["fill"] is None else f"{stats['fill']:.2%}",
        _format_count(stats["truncated_tokens"]),
        _format_count(stats["dropped_tokens"] + stats["tail_tokens"]),
    ]


def _format_share_cells(source: Figures) -> list[str]:
    about = "~" if source["is_stream"] else ""  # A stream's tokens are estimated from its start.
    trained = source["trained_token_share"]  # Prompts have none.
    return [
        f"{source['share']:.1%}",
        f"{about}{source['token_share']:.1%}",
        "-" if trained is None else f"{about}{trained:.1%}",
    ]


def _format_count(value: int | None) -> str:
    """Format a count exactly if that fits in ten columns, and otherwise as in `1.235B`."""
    if value is None:
        return "-"
    for unit, size in (("P", 10**15), ("T", 10**12), ("B", 10**9), ("M", 10**6)):
        if value >= max(size, 10**8):
            return f"{value / size:.4g}{unit}"
    return f"{value:,}"


def _make_notes(figures: Figures) -> list[str]:
    """Return the sentences that stand under the tables."""
    notes = _limit_notes(figures["notes"], "notes")
    notes += _limit_notes([_describe_stage(stage) for stage in figures["stages"][1:]], "stages")
    if (streams := figures["stream_layout"]) and streams["lanes"]:
        lanes = join_names(f"{count:,} in {name}" for name, count in streams["lanes"].items())
        layout, megabytes = "ranks: {ranks}, workers: {workers}", streams["bytes_per_rank"] / 1e6
        notes.append(
            f"stream_layout is {{{layout.format_map(streams)}}}. Lanes: {lanes}. They take about "
            f"{megabytes:,.0f} MB on a rank."
        )
    if run := figures["run"]:
        if len(run["stages"]) > _MAX_STAGE_COLUMNS:
            notes.append(f"The run has {len(run['stages']):,} stages, and to_dict() has them all.")
        if not run["is_whole"]:
            notes.append(f"The run goes on after the {run['steps']:,} steps in its table.")
    if sizes := figures["batch_sizes"]:
        by_source = join_names(f"{name} {size:,}" for name, size in sizes.items())
        notes.append(f"Samples in a rank's batch: {by_source}.")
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
        # A partition's notes are its parent's, and a group's are those of its sources.
        if "is_described" not in source:
            notes += _describe_source(name, source)
    return notes


def _limit_notes(notes: list[str], kind: str) -> list[str]:
    """Return the first few notes, and one that counts the rest."""
    if len(notes) <= _MAX_NOTES:
        return list(notes)
    return [*notes[:_MAX_NOTES], f"{len(notes) - _MAX_NOTES:,} more {kind} are in to_dict()."]


def _describe_stage(stage: Figures) -> str:
    start, total = f"epoch {stage['epoch']}", sum(stage["counts"].values())
    if stage["position"]:
        start += f", sample {stage['position']:,}"
    shares = (f"{name} {count / total:.0%}" for name, count in stage["counts"].items())
    return f"From {start}: {join_names(shares, 8)}."


def _describe_source(name: str, source: Figures) -> list[str]:
    """Return a source's own notes, and those on the rows, columns and tokens that it leaves out."""
    notes = [f"In {name}. {note}" for note in source["notes"]]
    left_out = {name: [f"{reason}: {count:,}" for reason, count in source["unused"].items()]}
    if columns := source["unshared_columns"]:
        left_out[name].append(f"columns that other sources lack: {join_names(columns)}")
    for role, stats in source.get("lm", {}).items():
        if role == "train":
            subject = f"{name} so far" if source["is_stream"] else name
        elif role != "opening":
            subject = f"{name}'s {role} rows"
        elif source["lm"].get("train", {}).get("documents"):
            continue  # What training has counted replaces the estimate from the first rows.
        else:
            subject = f"{name}'s first {stats['documents']:,} rows"
        left_out.setdefault(subject, []).extend(describe_left_out(stats))
        if remarks := describe_warnings(stats):
            notes.append(f"In {subject}: {'; '.join(remarks)}.")
    for subject, phrases in left_out.items():
        if phrases:
            notes.append(f"Left out of {subject}. {join_sentence(phrases)}")
    return notes


def _draw_table(table: Table) -> str:
    """Return a table as text, with the names in its first column shortened to fit the width."""
    _, *columns = zip(*table, strict=True)
    room = WIDTH - sum(_COLUMN_GAP + max(map(len, column)) for column in columns)
    rows = [[_shorten(escape_controls(name), room), *cells] for name, *cells in table]
    # The header is passed as a row, since tabulate would widen each column beyond its heading.
    alignment = ["left", *["right"] * len(columns)]
    return str(tabulate(rows, tablefmt="plain", colalign=alignment, disable_numparse=True))


def _shorten(name: str, room: int) -> str:
    """Cut a name to a width. The middle goes, since related names tend to differ at one end."""
    keep, short = min(len(name), room), name
    while _measure_width(short) > room and keep:
        keep -= 1
        short = f"{name[: keep - keep // 2]}~{name[len(name) - keep // 2 :]}"
    return short


def _wrap(text: str, bullet: str = "") -> str:
    """Wrap a paragraph. `textwrap` counts characters, so wide ones get half as many on a line."""
    text = escape_controls(text)
    width = WIDTH if _measure_width(text) == len(text) else WIDTH // 2
    return textwrap.fill(text, width, initial_indent=bullet, subsequent_indent=" " * len(bullet))


def _measure_width(text: str) -> int:
    """Return the most columns that a text takes in a terminal."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)
