"""Building a latency report, and writing it as an HTML page with its JSON beside it."""

import os
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Any

from densedisp_edge.errors import InputError
from densedisp_edge.files import encode_json, write_files_atomically
from densedisp_edge.report.latency_report import FORMAT_VERSION, render_page
from densedisp_edge.runtime.profiling.regression import Baseline, find_budget_violations
from densedisp_edge.runtime.system_info import SystemInfo


class ReportFile:
    """The destination and the pass criteria of a report. Construct it before measuring, so that bad paths fail early.

    Args:
        page_path: The HTML file to write. `json_path` has the same name with the suffix .json.
        budget_ms: The maximum p95 of a run.
        baseline_path: The JSON of an earlier report.
        tolerance_percent: How far a median may be above that in the earlier report.

    Raises:
        InputError: `page_path` is not a writable HTML path, or `baseline_path` is not a report.
    """

    def __init__(
        self, page_path: Path, budget_ms: float | None, baseline_path: Path | None, tolerance_percent: float
    ) -> None:
        if page_path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"The report {page_path} is a web page. End its name with .html; its JSON goes beside it.")
        self.page_path, self.json_path = page_path, page_path.with_suffix(".json")
        self._budget_ms, self._tolerance_percent = budget_ms, tolerance_percent
        self._baseline = Baseline(baseline_path) if baseline_path else None
        existing_parent = next(parent for parent in page_path.absolute().parents if parent.exists())
        if not existing_parent.is_dir() or not os.access(existing_parent, os.W_OK):
            raise InputError(f"Cannot write the report in {existing_parent}. Choose another --out.")

    def write(
        self, system_info: SystemInfo, image_description: str, runs: list[dict[str, Any]], errors: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Check `runs`, write both files and return the report, whose "failures" lists every failed check.

        The files are written even if every run failed, so that an earlier report is not mistaken for this one.

        Args:
            runs: Results of `FrameRecorder.summarize`.
            errors: The messages of the runs that could not be measured.
        """
        failures = [*errors, *(find_budget_violations(runs, self._budget_ms) if self._budget_ms else ())]
        report = {
            "version": FORMAT_VERSION,
            "measured_at": date.today().isoformat(),
            "board": system_info.to_dict(),
            "images": image_description,
            "budget_ms": self._budget_ms,
            "against": self._baseline and self._baseline.path.name,
            "tolerance_percent": self._tolerance_percent,
            "failures": failures,
            "runs": runs,
        }
        failures += self._baseline.find_regressions(report, self._tolerance_percent) if self._baseline else ()
        write_files_atomically({self.json_path: encode_json(report), self.page_path: render_page(report).encode()})
        return report
