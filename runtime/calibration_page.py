"""The content of the live page during a calibration: the capture's progress, and then its outcome."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from densedisp_edge.calib.solver import CalibrationSolution
from densedisp_edge.report.templates import encode_jpeg_data_url
from densedisp_edge.report.visualization import CORNER_COLOR, OUTLINE_COLOR, UNCOVERED_TINT, draw_outline
from densedisp_edge.runtime.calibration_report import draw_coverage_pair, format_coverage
from densedisp_edge.runtime.calibrator import Calibrator
from densedisp_edge.runtime.sinks.http_server import LiveViewServer
from densedisp_edge.runtime.sources.frame_timing import STALE_PERIODS, STALL_SECONDS

OUTLINE_LABEL = "The target, as detected now"
LEGEND = {
    label: "rgb({2} {1} {0})".format(*color)
    for label, color in {
        "Not covered by the target yet": np.add(UNCOVERED_TINT, 64),  # as on mid-gray
        "Corners of the accepted views": CORNER_COLOR,
        OUTLINE_LABEL: OUTLINE_COLOR,
    }.items()
}


class CalibrationPage:
    """Shows the state of `calibrator` on the live page. The caller sets the attributes as the calibration proceeds.

    Attributes:
        is_solving: Whether the capture has ended.
        solution: The result of `Calibrator.solve`, or None.
        notes: Sentences to show below the verdict, such as where the calibration was stored.
    """

    def __init__(self, calibrator: Calibrator) -> None:
        self._calibrator = calibrator
        self.is_solving = False
        self.solution: CalibrationSolution | None = None
        self.notes: list[str] = []

    @contextmanager
    def serve(self, host: str, port: int | None) -> Iterator[LiveViewServer]:
        """Serve the page. At the end of the block, send the verdict or the block's error to the pages that are open."""
        with LiveViewServer(host, port, self.build_response) as server:
            try:
                yield server
            except Exception as error:
                server.publish_final_response(self._build_final_response(str(error)))
                raise
            server.publish_final_response(self._build_final_response(None))

    def _is_stalled(self) -> bool:
        waiting_since, frame_rate = self._calibrator.waiting_since, self._calibrator.source.frame_rate
        timeout = STALL_SECONDS + STALE_PERIODS / frame_rate
        return waiting_since is not None and time.monotonic() - waiting_since > timeout

    def _format_progress(self) -> dict[str, str]:
        calibrator = self._calibrator
        return {
            "Views": f"{len(calibrator.collector.observations)} of {calibrator.view_count}",
            "Coverage": format_coverage(calibrator.compute_coverage()),
            "Target": str(calibrator.target),
        }

    def _render_images(self, has_outline: bool) -> list[str]:
        if not (latest := self._calibrator.latest_detection):
            return []
        frame, detection = latest
        images = draw_coverage_pair(frame, self._calibrator.collector.observations)
        if detection and has_outline:
            for image, corners in zip(images, detection.image_points_px, strict=True):
                draw_outline(image, corners * image.shape[1] / frame.size[0])
        return list(map(encode_jpeg_data_url, images))

    def build_response(self, query: Mapping[str, str]) -> dict[str, object]:
        """Return the JSON content for a `LiveViewServer`. Images are omitted if the page already has this frame."""
        calibrator, latest = self._calibrator, self._calibrator.latest_detection
        is_stale = not self.is_solving and latest is not None and self._is_stalled()
        if self.is_solving:
            hint, warnings = "solving; you can put the target down", []
        else:
            hint = "waiting for the cameras" if is_stale or not latest else calibrator.collector.hint
            warnings = [*calibrator.source.get_statistics().warnings, calibrator.describe_target_mismatch()]
        response: dict[str, object] = {
            "metrics": self._format_progress() | {"Now": hint},
            "warnings": list(filter(None, warnings)),
            "legend": LEGEND,
            "isStale": is_stale,
            "frameId": latest and latest[0].name,
        }
        if latest and query.get("displayed") != latest[0].name:
            response["images"] = self._render_images(has_outline=True)
        return response

    def _build_final_response(self, error_message: str | None) -> dict[str, object]:
        ending = f"The command has ended. It ran in {Path.cwd()}."
        outcome: dict[str, object] = {
            "grade": "error",
            "title": "The calibration failed",
            "summary": error_message or "",
            "figures": {},
            "problems": [],
            "notes": [ending],
        }
        if self.solution:
            verdict = self.solution.verdict
            outcome |= {
                "summary": verdict.summary,
                "figures": verdict.format_figures(),
                "problems": [text for text in map(str, verdict.problems) if text not in (error_message or "")],
                "notes": [*([error_message] if error_message else self.notes), ending],
            }
            if error_message and verdict.grade != "poor":
                outcome["title"] = f"Verdict: {verdict.grade}, but storing it failed"
            else:
                outcome |= {"grade": verdict.grade, "title": f"Verdict: {verdict.grade}"}
        return {
            "metrics": self._format_progress(),
            "warnings": [],
            "legend": {label: color for label, color in LEGEND.items() if label != OUTLINE_LABEL},
            "images": self._render_images(has_outline=False),
            "outcome": outcome,
        }
