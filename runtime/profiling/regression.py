"""Checking the runs of a latency report against a budget and against an earlier report."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from densedisp_edge.errors import InputError
from densedisp_edge.report.latency_report import FORMAT_VERSION, Run, format_run_title, get_latency_percentiles

MAX_REPORT_BYTES = 64 << 20


def _format_run_key(run: Run) -> str:
    """Return a description that is equal for comparable runs."""
    parts = (
        format_run_title({**run, "model": Path(run["model"])}),
        f"{run['threads']} threads",
        "calibrated" if run["is_calibrated"] else None,
        "live" if "live" in run else None,
    )
    return ", ".join(filter(None, parts))


def _describe_latency_scope(run: Run) -> str:
    return " from capture to depth" if "live" in run else ""


def _describe_device(report: Mapping[str, Any]) -> str:
    return ", ".join(filter(None, (str(report["board"][key]) for key in ("model", "gpu", "power_mode"))))


class Baseline:
    """The median latencies of the earlier report whose JSON is at `path`.

    Raises:
        InputError: `path` is missing, is not a latency report, or has a later format version.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"{path} is not a file. Give the JSON of an earlier report.")
        try:
            if path.stat().st_size > MAX_REPORT_BYTES:
                raise ValueError(f"it is larger than {MAX_REPORT_BYTES} bytes")
            report = json.loads(path.read_bytes())
            if report["version"] > FORMAT_VERSION:
                raise InputError(f"{path} is from a later version. Upgrade densedisp-edge.")
            self._median_ms_by_run = {
                _format_run_key(run): float(get_latency_percentiles(run)["p50"]) for run in report["runs"]
            }
            self._device = _describe_device(report)
            if not all(0 < median_ms < float("inf") for median_ms in self._median_ms_by_run.values()):
                raise ValueError("a latency is not a positive number")
        except InputError:
            raise
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not the JSON of a latency report. Give the one beside the page.") from error

    def find_regressions(self, report: Mapping[str, Any], tolerance_percent: float) -> Iterator[str]:
        """Yield a message for each run of `report` whose median is over `tolerance_percent` above the baseline's.

        A run without a comparable baseline also fails; otherwise a renamed model would always pass.
        """
        if _describe_device(report) != self._device:
            yield f"{self.path} was measured on {self._device}, and this on {_describe_device(report)}."
            return
        for run in report["runs"]:
            median_ms = get_latency_percentiles(run)["p50"]
            if (baseline_ms := self._median_ms_by_run.get(_format_run_key(run))) is None:
                yield f"{self.path} has no run of {_format_run_key(run)}."
            elif median_ms > baseline_ms * (1 + tolerance_percent / 100):
                yield (
                    f"{format_run_title(run)} is {median_ms / baseline_ms - 1:.0%} slower"
                    f"{_describe_latency_scope(run)}: {median_ms:.2f} ms, and was {baseline_ms:.2f}."
                )


def find_budget_violations(runs: Sequence[Run], budget_ms: float) -> Iterator[str]:
    """Yield a message for each run whose p95 is above `budget_ms`. A search applies its budget in the same way."""
    for run in runs:
        if (p95_ms := get_latency_percentiles(run)["p95"]) > budget_ms:
            yield (
                f"{format_run_title(run)} is over the budget of {budget_ms:g} ms, "
                f"at a p95 of {p95_ms:.2f} ms{_describe_latency_scope(run)}."
            )
