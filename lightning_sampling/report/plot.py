"""Plot a preview: each source's size against its share, and the mixture over training."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_sampling.errors import SamplingError, escape_controls

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_BARS, _MAX_BANDS = 60, 9
_GREY, _DARK_BLUE = "#b8bcc2", "#30475e"
_BAND_COLOURS = [f"C{number}" for number in (0, 1, 2, 3, 4, 5, 6, 8, 9, 7)]
"""These are matplotlib's default colours, with its grey moved to the end."""


def draw(figures: Mapping[str, Any]) -> "Figure":
    """Return a figure with both plots, given the result of `Preview.to_dict`."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise SamplingError(
            "Plotting needs matplotlib. Run `pip install matplotlib`, or install this package "
            "with its [plot] extra."
        ) from error

    names = _rank_sources(figures)
    height = max(3.6, 1.4 + 0.2 * min(len(names), _MAX_BARS))
    figure = Figure(figsize=(12, height), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_size_against_share(left, figures, [name for name in names if name in figures["sources"]])
    _draw_mix_over_training(right, figures, names)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _rank_sources(figures: Mapping[str, Any]) -> list[str]:
    """List the sources that any stage draws on, those with most samples in this epoch first."""
    peaks: dict[str, int] = {}
    for stage in figures["stages"]:
        for name, count in stage["counts"].items():
            peaks[name] = max(peaks.get(name, 0), count)
    drawn = (name for name, peak in peaks.items() if peak)
    return sorted(drawn, key=lambda name: (-figures["counts"].get(name, 0), -peaks[name]))


def _make_label(name: str) -> str:
    """Shorten a name, and escape the dollar signs that matplotlib would take for a formula."""
    text = escape_controls(name)
    return (text if len(text) <= 28 else f"{text[:14]}~{text[-13:]}").replace("$", r"\$")


def _draw_size_against_share(axes: Any, figures: Mapping[str, Any], names: list[str]) -> None:
    """Draw two bars for each source: its share of the data, and its share of the epoch."""
    sources, shown = figures["sources"], names[:_MAX_BARS]
    sizes = {name: sources[name]["available_samples"] for name in names}
    total = sum(filter(None, sizes.values())) or 1
    of_data = [100 * (sizes[name] or 0) / total for name in shown]
    of_epoch = [100 * sources[name]["share"] for name in shown]
    places = np.arange(len(shown))
    axes.barh(places - 0.2, of_data, 0.4, color=_GREY, label="of the data")
    axes.barh(places + 0.2, of_epoch, 0.4, color=_DARK_BLUE, label=f"of epoch {figures['epoch']}")
    labels = [_make_label(name) + (" (stream)" if sizes[name] is None else "") for name in shown]
    axes.set_yticks(places, labels, fontsize=9)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    title = "Size against share"
    if len(shown) < len(names):
        title += f", largest {len(shown)} of {len(names):,}"
    axes.set(xlabel="share (%)", title=title)
    axes.legend(frameon=False, loc="lower right")


def _draw_mix_over_training(axes: Any, figures: Mapping[str, Any], names: list[str]) -> None:
    """Draw each source's share by epoch as a band. Beyond ten, the smallest share one band."""
    stages = [(stage, sum(stage["counts"].values())) for stage in figures["stages"]]
    starts = [stage["epoch"] + min(stage["position"] / size, 1) for stage, size in stages]
    if 0 < starts[-1] < 1 and figures["epoch"] == 0:
        # A run that is steered inside its first epoch may never have a second.
        end = min(starts[-1] * 1.25, 1)
    else:
        end = max(starts[-1] * 1.25, starts[-1] + 1, figures["epoch"] + 1, 3)
    shown = names if len(names) <= _MAX_BANDS + 1 else names[:_MAX_BANDS]
    bands = [
        [100 * stage["counts"].get(name, 0) / size for stage, size in (*stages, stages[-1])]
        for name in shown
    ]
    labels, colours = list(map(_make_label, shown)), list(_BAND_COLOURS)
    if len(shown) < len(names):
        bands.append((100 - np.sum(bands, axis=0)).tolist())
        labels.append(f"{len(names) - len(shown):,} others")
        colours[-1] = _GREY
    areas = axes.stackplot(
        [*starts, end], bands, colors=colours, step="post", edgecolor="white", lw=0.5
    )
    axes.set(
        xlim=(0, end), ylim=(0, 100), xlabel="epoch", ylabel="share (%)", title="Mix over training"
    )
    axes.legend(
        areas[::-1], labels[::-1], frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)
    )
