"""The sink that shows the newest result and the stream's status on a web page."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from densedisp_edge.report.templates import encode_jpeg_data_url
from densedisp_edge.report.visualization import colorize_disparity, resize_for_page
from densedisp_edge.runtime.result import Result
from densedisp_edge.runtime.sinks.base import Sink, SinkContext
from densedisp_edge.runtime.sinks.http_server import LiveViewServer
from densedisp_edge.runtime.sources.frame_timing import STALE_PERIODS, STALL_SECONDS

LEGEND_TICK_COUNT = 5
RESULT_TIMEOUT_SECONDS = 0.1

logger = logging.getLogger(__name__)


def _format_distance(result: Result, disparity: float) -> str:
    if math.isnan(disparity):
        return "unknown"
    if result.calibration is None:
        return f"{disparity:.1f} px"
    depth = float(result.calibration.depth(np.array(disparity, np.float32)))
    return "far" if math.isnan(depth) else f"{depth:.2f} m"


def _format_pointer_distance(result: Result, query: Mapping[str, str]) -> str:
    """Format the distance at the query's `x` and `y`, which are fractions of the image's width and height."""
    x, y = (float(query.get(name, "nan")) for name in "xy")
    if not (0 <= x < 1 and 0 <= y < 1):
        return ""
    pixel = int(y * result.disparity.shape[0]), int(x * result.disparity.shape[1])
    return _format_distance(result, float(result.disparity[pixel]) if result.valid[pixel] else math.nan)


class LiveViewSink(Sink):
    """Serves the live page while it is entered. `write` only stores the result, which the server's threads render.

    Attributes:
        server: The `LiveViewServer`, once the sink is entered.
    """

    def __init__(self, context: SinkContext) -> None:
        super().__init__(context)
        self._latest: tuple[int, float, Result] | None = None  # the sequence number, the arrival time and the result
        self._result_event = threading.Event()
        self._render_cached = lru_cache(1)(self._render_images)

    def __enter__(self) -> "LiveViewSink":
        self.server = LiveViewServer(self.context.view_host, self.context.view_port, self._build_response).__enter__()
        logger.info(self.server.url_message)
        return self

    def write(self, result: Result) -> None:
        """Make `result` the one that the page shows."""
        self._latest = (self._latest[0] + 1 if self._latest else 0), time.monotonic(), result
        self._result_event.set()

    def close(self) -> None:
        """Stop the server."""
        self.server.__exit__()

    def _render_images(self, result: Result) -> dict[str, object]:
        color_range = self.context.get_color_range(result)
        picture = colorize_disparity(resize_for_page(result.trusted_disparity), color_range)
        return {
            "images": [encode_jpeg_data_url(resize_for_page(result.image)), encode_jpeg_data_url(picture)],
            "colorbar": encode_jpeg_data_url(colorize_disparity(np.linspace(0, color_range, 256)[None], color_range)),
            "ticks": [_format_distance(result, value) for value in np.linspace(0, color_range, LEGEND_TICK_COUNT)],
        }

    def _build_response(self, query: Mapping[str, str]) -> dict[str, object]:
        # The cores are idle just after a frame is matched, so rendering waits for the next result.
        self._result_event.clear()
        self._result_event.wait(RESULT_TIMEOUT_SECONDS)
        stream, status = self.context.stream, self.context.stream.status
        row_error = status.health.row_error_px
        metrics = {
            "Frame rate": f"{status.rate:.1f} /s",
            "Latency": f"{status.latency_ms:.0f} ms, p99 {status.latency_p99_ms:.0f}",
            "Skew": f"{status.skew_ms:.1f} ms",
            "Dropped": f"{status.skipped} late, {status.unpaired} unpaired",
            "Rig": status.health.state + ("" if row_error is None else f", row error {row_error:.2f} px"),
        }
        warnings = [*status.troubles, status.health.message]
        response: dict[str, object] = {"metrics": metrics, "warnings": list(filter(None, warnings))}
        if self._latest is None:
            return response
        number, arrival_time, result = self._latest
        timeout = STALL_SECONDS + STALE_PERIODS * max(1 / stream.source.frame_rate, status.latency_ms / 1000)
        is_stale = stream.source.is_live and time.monotonic() - arrival_time > timeout
        pointer = "" if is_stale else _format_pointer_distance(result, query)
        response |= {"frameId": number, "isStale": is_stale, "pointer": pointer}
        return response if query.get("displayed") == str(number) else response | self._render_cached(result)
