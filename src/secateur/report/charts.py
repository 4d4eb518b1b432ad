"""Plots, as SVG to go inside a page."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import cycle
from typing import Any, Concatenate, ParamSpec

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from secateur.wording import printable

P = ParamSpec("P")
Report = Mapping[str, Any]

_GREEN, _RUST, _GREY = "#1f7a5a", "#c2532d", "#68736e"
_BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
_NAMES_IN_KEY = 16
_LONGEST_NAME = 40
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser sets the text, so any script shows
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9ecea",
    "legend.frameon": False,
}


def chart[**P](draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, Markup]:
    @wraps(draw)
    def svg(*args: P.args, **kwargs: P.kwargs) -> Markup:
        file = io.StringIO()
        with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that it lacks
            figure = Figure((10, 3.6), layout="constrained")
            draw(figure.subplots(), *args, **kwargs)
            figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return Markup(file.getvalue()[file.getvalue().index("<svg") :])

    return svg


@chart
def damage(axes: Axes, curves: Mapping[str, Report]) -> None:
    for colour, curve in zip(_by_depth(axes, list(curves)), curves.values(), strict=True):
        removed, values = np.array(curve["removed"]), np.array(curve["damage"], float)
        shown = values > 0
        axes.plot(removed[shown] / max(1, removed.max()), values[shown], color=colour, linewidth=1)
    axes.set(xlabel="Share of the group's channels removed", ylabel="Damage", yscale="log", xlim=(0, 1))
    axes.set_ylim(bottom=max(axes.get_ylim()[0], axes.get_ylim()[1] * 1e-7))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(lambda x, _: np.format_float_positional(x, 3, fractional=False, trim="-"))
    axes.yaxis.set_minor_formatter(NullFormatter())


@chart
def steps(axes: Axes, trials: Sequence[Report]) -> None:
    for accepted, name, marker, colour in ((True, "Accepted", "o", _GREEN), (False, "Rejected", "x", _RUST)):
        points = [(n, x["drop"]) for n, x in enumerate(trials, 1) if x["accepted"] == accepted]
        axes.plot(*np.reshape(points, (-1, 2)).T, marker, color=colour, markersize=5, label=name)
    axes.set(xlabel="Step", ylabel="Drop on validation data")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(**_BESIDE)


@chart
def scales(axes: Axes, histogram: Report) -> None:
    axes.stairs(histogram["counts"], histogram["edges"], fill=True, color=_GREEN)
    axes.axvline(histogram["threshold"], color=_RUST, label=f"Threshold {histogram['threshold']:.3g}")
    axes.set(xlabel="Batch-norm scale", ylabel="Channels")
    axes.legend(**_BESIDE)


@chart
def losses(axes: Axes, history: Report) -> None:
    axes.plot(range(1, len(history["losses"]) + 1), history["losses"], "o-", color=_GREEN, markersize=4)
    axes.set(xlabel="Epoch", ylabel="Mean loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


@chart
def sensitivity(axes: Axes, report: Report, key: str) -> None:
    layers = report["layers"]
    for colour, layer in zip(_by_depth(axes, [x["name"] for x in layers]), layers, strict=True):
        axes.plot(report["rates"], layer[key], color=colour, linewidth=1.2)
    axes.set(xlabel="Share of the layer's channels removed", ylabel="Accuracy, %", ylim=(0, 101))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


@chart
def comparison(axes: Axes, report: Report) -> None:
    key, unit = ("params", "Parameters") if report["kind"] == "keep_params" else ("macs", "MACs")
    whole, rows = report["baseline"], report["rows"]
    for name, marker in zip(dict.fromkeys(row["method"] for row in rows), cycle("os^vDPX*"), strict=False):
        own = [(x[key] / whole[key], x["accuracy"], x["accuracy_error"]) for x in rows if x["method"] == name]
        axes.errorbar(*np.transpose(own), marker=marker, linewidth=1.2, elinewidth=0.7, label=name)
    axes.axhline(whole["accuracy"], color=_GREY, linestyle="--", linewidth=1, label="unpruned")
    axes.set(xlabel=f"{unit} kept", ylabel="Accuracy, %")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(**_BESIDE)


def _by_depth(axes: Axes, names: list[str]) -> np.ndarray:
    """A colour for each name, and a key that spells out as many as fit."""
    colours = mpl.colormaps["viridis"](np.linspace(0, 0.92, max(1, len(names))))
    scale = ScalarMappable(Normalize(-0.5, len(colours) - 0.5), ListedColormap(colours))
    key = axes.figure.colorbar(scale, ax=axes, pad=0.02)
    named = np.unique(np.linspace(0, len(names) - 1, min(len(names), _NAMES_IN_KEY)).round().astype(int))
    key.set_ticks(named.tolist(), labels=[printable(names[index])[-_LONGEST_NAME:] for index in named])
    key.ax.invert_yaxis()
    key.ax.tick_params(labelsize=8)
    return colours[: len(names)]
