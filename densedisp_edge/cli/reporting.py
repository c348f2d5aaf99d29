"""The report options and the printed summary that `dde profile` and `dde run --profile` share."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from densedisp_edge.cli.options import parse_percent
from densedisp_edge.cli.output_lock import lock_output_file
from densedisp_edge.errors import DdeError
from densedisp_edge.output_paths import check_overwrite
from densedisp_edge.units import parse_milliseconds

if TYPE_CHECKING:
    from densedisp_edge.runtime.system_info import SystemInfo

DEFAULT_TOLERANCE = "10%"
BudgetOption = Annotated[str | None, typer.Option(help="Fail if a p95 is above this, such as 33ms.")]
AgainstOption = Annotated[
    Path | None, typer.Option(help="Fail if a median is slower than in this earlier report's JSON.")
]
ToleranceOption = Annotated[str, typer.Option(help="How much slower --against allows.")]


def _print_runs(runs: list[dict[str, Any]]) -> None:
    from densedisp_edge.cli.terminal import print_table
    from densedisp_edge.report.latency_report import get_latency_percentiles

    header = "Model", "Backend", "Size", "p50, ms", "p95", "p99", "max", "Frames/s", "Speed-up on SGBM"
    rows = (
        (
            run["model"],
            f"{run['backend']} {run['precision']}",
            "{}x{}".format(*run["size"]),
            *(f"{milliseconds:.1f}" for milliseconds in get_latency_percentiles(run).values()),
            f"{run['frames_per_second']:.1f}",
            f"{run['sgbm']['speed_up']:.2f}x" if run["sgbm"] else "",
        )
        for run in runs
    )
    print_table(header, rows, text_columns=3)
    if "live" in runs[0]:
        print("These latencies are from capture to depth.")


class ReportWriter:
    """Parses the report options, and locks and checks the output paths before anything is measured."""

    def __init__(
        self,
        page_path: Path,
        budget: str | None,
        against: Path | None,
        tolerance: str,
        overwrite: bool,
        inputs: Iterable[Path],
    ) -> None:
        from densedisp_edge.runtime.profiling.report_file import ReportFile

        budget_ms = None if budget is None else parse_milliseconds(budget)
        self._file = ReportFile(page_path, budget_ms, against, parse_percent(tolerance))
        lock_output_file(self._file.json_path)
        check_overwrite([page_path, self._file.json_path], overwrite, [*inputs, *filter(None, [against])])

    def finish(
        self, system_info: "SystemInfo", image_description: str, runs: list[dict[str, Any]], errors: Iterable[str] = ()
    ) -> None:
        """Write the report (see `ReportFile.write`) and print its summary. Then raise DdeError if it has failures."""
        report = self._file.write(system_info, image_description, runs, errors)
        if runs:
            _print_runs(runs)
        print(f"Wrote {self._file.page_path} and {self._file.json_path}", flush=True)
        if report["failures"]:
            raise DdeError(" ".join(dict.fromkeys(report["failures"])))
