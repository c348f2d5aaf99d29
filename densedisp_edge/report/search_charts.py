"""The charts of a search's report, as SVG. They are embedded unescaped, so they must contain no text from users."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colors, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Trials = Sequence[Mapping[str, Any]]  # in the form of search.json

STYLE: Any = {"svg.fonttype": "none", "font.size": 10, "axes.spines.top": False, "axes.spines.right": False}
BLUE, GRAY, RED = "#1f6fb2", "#9aa3ab", "#c0392b"
MAX_POINT_LABELS = 25


class LatencyFit(NamedTuple):
    """A straight line from GFLOP to median latency. Errors are relative."""

    slope: float  # milliseconds per GFLOP
    intercept: float  # milliseconds
    r_squared: float
    median_error: float
    latency_model_error: float | None  # the median error of the search's predictions; None if it made none


def _get_column(trials: Trials, key: str) -> np.ndarray:
    return np.array([trial[key] for trial in trials], float)


def fit_latency_to_flops(measured: Trials) -> LatencyFit | None:
    """Fit a line by least squares on the relative error. Return None for fewer than three distinct FLOP counts."""
    gflops, latencies = _get_column(measured, "flops") / 1e9, _get_column(measured, "median_ms")
    if len(set(gflops)) < 3:
        return None
    slope, intercept = np.polyfit(gflops, latencies, 1, w=1 / latencies)
    model_errors = [abs(trial["predicted_ms"] / trial["median_ms"] - 1) for trial in measured if trial["predicted_ms"]]
    return LatencyFit(
        slope,
        intercept,
        r_squared=np.corrcoef(gflops, latencies)[0, 1] ** 2,
        median_error=float(np.median(abs((slope * gflops + intercept) / latencies - 1))),
        latency_model_error=float(np.median(model_errors)) if model_errors else None,
    )


def _plot_pareto_front(
    axes: Axes, trained: Trials, budget_ms: float | None, best_trial: Mapping[str, Any] | None
) -> None:
    latencies, errors, gflops = (_get_column(trained, name) for name in ("p95_ms", "bad_percent", "flops"))
    is_on_front = _get_column(trained, "pareto") > 0
    markers = axes.scatter(
        latencies, errors, np.where(is_on_front, 60, 18), gflops / 1e9, norm=colors.LogNorm(), zorder=3
    )
    markers.set(
        edgecolor=np.where(is_on_front, "black", "none"), urls=[f"#trial{trial['number']}" for trial in trained]
    )
    order = np.argsort(latencies)
    axes.step(latencies[order], np.minimum.accumulate(errors[order]), where="post", color=GRAY, linewidth=1)
    for index in np.flatnonzero(is_on_front)[:MAX_POINT_LABELS]:
        axes.annotate(
            trained[index]["number"], (latencies[index], errors[index]), (5, 4), textcoords="offset points", size=8
        )
    if budget_ms:
        axes.axvline(budget_ms, color=RED, linestyle="--", linewidth=1, label="Budget")
    if best_trial:
        axes.plot(
            best_trial["p95_ms"],
            best_trial["bad_percent"],
            "*",
            color=RED,
            markersize=14,
            label="Best trial, final model",
        )
    if budget_ms or best_trial:
        axes.legend(markerscale=0.7)
    colorbar = axes.figure.colorbar(markers, label="GFLOP", format="%g")
    colorbar.ax.yaxis.set_minor_formatter(ticker.FormatStrFormatter("%g" if gflops.max() < 10 * gflops.min() else ""))
    axes.set(xlabel="p95 latency, ms", ylabel="Bad pixels, %")


def _plot_convergence(axes: Axes, trained: Trials, measured: Trials) -> None:
    numbers, energies = _get_column(trained, "number"), _get_column(trained, "energy")
    axes.plot(numbers, energies, "o", color=GRAY, markersize=4, label="Trial")
    axes.step(numbers, np.minimum.accumulate(energies), where="post", color=BLUE, label="Best so far")
    if over_budget := [trial["number"] for trial in measured if trial["bad_percent"] is None]:
        axes.plot(
            over_budget,
            [0.98] * len(over_budget),
            "x",
            color=RED,
            transform=axes.get_xaxis_transform(),
            label="Over the budget",
        )
    axes.set(xlabel="Trial", ylabel="Energy")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.legend(frameon=False)


def _plot_operation_mix(axes: Axes, measured: Trials) -> None:
    names = sorted({name for trial in measured for name in trial["operations"]})
    edges = np.append(_get_column(measured, "number"), measured[-1]["number"] + 1) - 0.5
    percentages = [[100 * trial["operations"].get(name, 0) for trial in (*measured, measured[-1])] for name in names]
    axes.stackplot(edges, percentages, labels=names, step="post", alpha=0.85)
    axes.set(xlabel="Trial", ylabel="Fraction, %", xlim=(edges[0], edges[-1]), ylim=(0, 100))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)


def _plot_latency_against_flops(axes: Axes, measured: Trials) -> None:
    gflops, latencies = _get_column(measured, "flops") / 1e9, _get_column(measured, "median_ms")
    axes.plot(gflops, latencies, "o", color=BLUE, markersize=4)
    if fit := fit_latency_to_flops(measured):
        axes.plot(np.sort(gflops), fit.slope * np.sort(gflops) + fit.intercept, color=GRAY, linewidth=1)
    axes.set(
        xlabel="GFLOP", ylabel="Median latency, ms", xlim=(0, 1.08 * gflops.max()), ylim=(0, 1.08 * latencies.max())
    )


def render_charts(measured: Trials, budget_ms: float | None, best_trial: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the SVG of each chart that has data, by name.

    Args:
        measured: The trials of search.json that have a latency.
        budget_ms: The budget for the p95 latency, if any.
        best_trial: The "pick" of search.json.
    """
    trained = [trial for trial in measured if trial["bad_percent"] is not None]
    plots: dict[str, tuple[Any, ...]] = {
        "pareto": (_plot_pareto_front, trained, budget_ms, best_trial),
        "convergence": (_plot_convergence, trained, measured),
        "operations": (_plot_operation_mix, [trial for trial in measured if trial["operations"]]),
        "flops": (_plot_latency_against_flops, measured),
    }
    charts = {}
    for name, (plot, trials, *arguments) in plots.items():
        if trials:
            with rc_context(STYLE | {"svg.hashsalt": name}):
                figure = Figure((6, 3.8), layout="constrained")
                plot(figure.subplots(), trials, *arguments)
                figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator")))
            charts[name] = "<svg" + text.getvalue().partition("<svg")[2]
    return charts
