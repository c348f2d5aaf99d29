"""Rendering a latency report as an HTML page. The template draws its charts as SVG, without a plotting library."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from densedisp_edge.report.templates import render_template
from densedisp_edge.tracing import STAGE_GROUPS

FORMAT_VERSION = 1
GROUP_COLORS = ("#8c6bb1", "#98a2ab", "#1f6fb2", "#6bb6e3", "#e9a23b", "#d1495b", "#3c9d74", "#4b3f36")

Run = Mapping[str, Any]  # an element of a report's "runs"


def format_run_title(run: Run) -> str:
    """Return the model and the settings of `run` as one phrase."""
    return "{model} on {backend} in {precision} at {size[0]}x{size[1]} with {max_disparity} disparities".format(**run)


def get_latency_percentiles(run: Run) -> Mapping[str, float]:
    """Return the milliseconds by which `run` is judged: from capture to depth if it is live, else of the call."""
    return run.get("live", run)["latency_ms"]


def _compute_axis_ticks(max_value: float) -> list[float]:
    """Return ticks from zero to beyond `max_value`, in steps of 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(max(max_value, 1e-3) / 4))
    step = next(factor * power for factor in (1, 2, 5, 10) if max_value / (factor * power) <= 6)
    return [index * step for index in range(int(max_value / step) + 2)]


def _sum_stages_by_group(run: Run) -> dict[str, float]:
    totals_ms = Counter[str]()
    for stage in run["stages"]:
        totals_ms[stage["group"]] += stage["ms"]
    return dict(totals_ms)


def render_page(report: Mapping[str, Any]) -> str:
    """Return a self-contained HTML page for the JSON form of a report."""
    runs = [{**run, "title": format_run_title(run), "groups": _sum_stages_by_group(run)} for run in report["runs"]]
    return render_template(
        "latency_report.html",
        **{**report, "runs": runs},
        device=report["board"],
        colors=dict(zip(STAGE_GROUPS, GROUP_COLORS, strict=True)),
        compute_ticks=_compute_axis_ticks,
    )
