"""A preview's figures as a picture."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_sampling.errors import SamplingError, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BARS, _MOST_BANDS = 60, 9
_GREY = "#b8bcc2"


def draw(figures: Mapping[str, Any]) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise SamplingError(
            "Plotting needs matplotlib. Run `pip install matplotlib`, or install this package "
            "with its [plot] extra."
        ) from error

    stages = figures["stages"]
    known = dict.fromkeys(name for stage in stages for name in stage["counts"])
    peak = {name: max(stage["counts"].get(name, 0) for stage in stages) for name in known}
    names = sorted(
        filter(peak.__getitem__, peak),
        key=lambda name: (-figures["counts"].get(name, 0), -peak[name]),
    )
    height = max(3.6, 1.4 + 0.2 * min(len(names), _MOST_BARS))
    figure = Figure(figsize=(12, height), layout="constrained")
    left, right = figure.subplots(1, 2)
    _size_against_share(left, figures, [name for name in names if name in figures["sources"]])
    _mix_over_training(right, figures, names)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _label(name: str) -> str:
    text = printable(name)
    return (text if len(text) <= 28 else f"{text[:14]}~{text[-13:]}").replace("$", r"\$")


def _size_against_share(axes: Any, figures: Mapping[str, Any], names: list[str]) -> None:
    sources, shown = figures["sources"], names[:_MOST_BARS]
    total = sum(sources[name]["available_samples"] or 0 for name in names) or 1
    sizes = [sources[name]["available_samples"] for name in shown]
    places = np.arange(len(shown))
    axes.barh(
        places - 0.2, [100 * (n or 0) / total for n in sizes], 0.4, color=_GREY, label="of the data"
    )
    shares = [100 * sources[name]["share"] for name in shown]
    axes.barh(places + 0.2, shares, 0.4, color="#30475e", label=f"of epoch {figures['epoch']}")
    labels = [
        _label(name) + " (stream)" * (n is None) for name, n in zip(shown, sizes, strict=True)
    ]
    axes.set_yticks(places, labels, fontsize=9)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    of_all = f", largest {len(shown)} of {len(names):,}" if len(shown) < len(names) else ""
    axes.set(xlabel="share (%)", title=f"Size against share{of_all}")
    axes.legend(frameon=False, loc="lower right")


def _mix_over_training(axes: Any, figures: Mapping[str, Any], names: list[str]) -> None:
    stages = [(stage, sum(stage["counts"].values())) for stage in figures["stages"]]
    starts = [stage["epoch"] + min(stage["position"] / size, 1) for stage, size in stages]
    end = max(starts[-1] * 1.25, starts[-1] + 1, figures["epoch"] + 1, 3)
    # A run that is steered inside its first epoch may never have a second.
    end = min(starts[-1] * 1.25, 1) if 0 < starts[-1] < 1 and not figures["epoch"] else end
    named = names if len(names) <= _MOST_BANDS + 1 else names[:_MOST_BANDS]
    bands = [
        [100 * stage["counts"].get(name, 0) / size for stage, size in (*stages, stages[-1])]
        for name in named
    ]
    labels, colours = list(map(_label, named)), [f"C{n}" for n in (0, 1, 2, 3, 4, 5, 6, 8, 9, 7)]
    if len(named) < len(names):
        bands.append((100 - np.sum(bands, axis=0)).tolist())
        labels, colours[-1] = [*labels, f"{len(names) - len(named):,} others"], _GREY
    areas = axes.stackplot(
        [*starts, end], bands, colors=colours, step="post", edgecolor="white", lw=0.5
    )
    axes.set(
        xlim=(0, end), ylim=(0, 100), xlabel="epoch", ylabel="share (%)", title="Mix over training"
    )
    axes.legend(
        areas[::-1], labels[::-1], frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)
    )
