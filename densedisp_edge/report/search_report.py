"""Rendering a search's summary, the content of search.json, as CSV and as a self-contained HTML page."""

import base64
import csv
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from densedisp_edge.report import search_charts
from densedisp_edge.report.templates import render_template

# Keys of a trial in search.json, or of its "timing". Users' scripts read them, so they must never change.
CSV_COLUMNS = (
    *("number", "parent", "pareto"),
    *("bad_percent", "median_ms", "p95_ms", "flops", "parameters", "energy", "steady_ms", "predicted_ms"),
    *("is_stable", "frames", "backend", "power_mode", "celsius", "joules"),
    *("architecture", "fault", "export"),
)


def find_pareto_front(trials: search_charts.Trials) -> set[int]:
    """Return the numbers of the trained trials that no other dominates in error, p95 latency and FLOPs."""
    trained = [trial for trial in trials if trial.get("bad_percent") is not None]
    points = np.array([[trial["bad_percent"], trial["p95_ms"], trial["flops"]] for trial in trained])
    return {
        trial["number"]
        for trial, point in zip(trained, points, strict=True)
        if not ((points <= point).all(1) & (points < point).any(1)).any()
    }


def _escape_cell(value: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def render_csv(summary: Mapping[str, Any]) -> str:
    """Return the content of trials.csv: one row of `CSV_COLUMNS` for each trial."""
    rows = (trial | trial.get("timing", {}) for trial in summary["trials"])
    writer = csv.writer(text := io.StringIO())
    writer.writerows([CSV_COLUMNS, *([_escape_cell(row.get(column)) for column in CSV_COLUMNS] for row in rows)])
    return text.getvalue()


def render_html(summary: Mapping[str, Any], operation_unit: str) -> str:
    """Return the content of report.html. `operation_unit` names what the trials' "operations" are fractions of."""
    measured = [trial for trial in summary["trials"] if "median_ms" in trial]
    return render_template(
        "search_report.html",
        **summary,
        best_trial=summary["pick"],
        operation_unit=operation_unit,
        charts=search_charts.render_charts(measured, summary["settings"]["max_latency_ms"], summary["pick"]),
        fit=search_charts.fit_latency_to_flops(measured),
        csv=base64.b64encode(render_csv(summary).encode()).decode(),
    )
