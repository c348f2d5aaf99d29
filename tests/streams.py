"""Test inputs: password-protected MJPEG cameras over HTTP on loopback, video files and a synthetic source."""

import base64
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import cv2
import numpy as np

from densedisp_edge.runtime.backends.parity import generate_check_pair
from densedisp_edge.runtime.frame import StereoFrame, format_frame_name
from densedisp_edge.runtime.sources.base import FrameSource

PASSWORD = "s3cret,@/pw"


class NetworkCamera:
    """Serves `render_frame(index)`, an image or JPEG bytes, at `rate` frames/s while it is entered.

    The index is `time.monotonic() * rate`, so all cameras are synchronized. Clear `sending` to simulate a stall.
    """

    def __init__(self, render_frame, rate=20):
        self.port, self._server = 0, None
        self.sending = threading.Event()
        self.sending.set()
        self._render_frame, self._rate = render_frame, rate

    @property
    def url(self):
        return f"http://robot:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/video"

    def _send_frames(self, file, stop_event):
        """Frames that are due during a stall are sent late, in a burst, as over a congested link."""
        index = int(time.monotonic() * self._rate) + 1
        while not stop_event.is_set():
            image = self._render_frame(index)
            content = image if isinstance(image, bytes) else cv2.imencode(".jpg", image)[1].tobytes()
            time.sleep(max(index / self._rate - time.monotonic(), 0))
            if self.sending.wait(0.05):
                file.write(
                    b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(content), content)
                )
                index += 1

    def start(self):
        """Start serving, on the previous port if there is one."""
        camera, stop_event = self, threading.Event()

        class Handler(BaseHTTPRequestHandler):
            disable_nagle_algorithm = True

            def do_GET(self):
                authorization = f"Basic {base64.b64encode(f'robot:{PASSWORD}'.encode()).decode()}"
                is_authorized = self.headers.get("Authorization") == authorization
                self.send_response(200 if is_authorized else 401)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
                self.end_headers()
                if is_authorized:
                    with suppress(OSError):
                        camera._send_frames(self.wfile, stop_event)

            def log_message(self, *_):
                pass

        self._server, self._stop_event = ThreadingHTTPServer(("127.0.0.1", self.port), Handler), stop_event
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def stop(self, *_):
        """Close all connections and stop serving."""
        self._stop_event.set()
        self._server.shutdown()
        self._server.server_close()

    __enter__, __exit__ = start, stop


def count_video_frames(path):
    """Return the number of frames that OpenCV can read from `path`."""
    return sum(1 for _ in iter(cv2.VideoCapture(str(path)).grab, False))


def write_video(path, images, rate=20):
    """Write BGR `images` to a lossless video."""
    images = list(images)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), rate, images[0].shape[1::-1])
    for image in images:
        writer.write(image)
    writer.release()


class SyntheticSource(FrameSource):
    """A minimal `FrameSource` of small frames with no timestamps. Frame `index` is shifted down by `index` rows."""

    def __init__(self, frame_count=3, *, is_live=False):
        self.frame_count, self.is_live, self.paths = frame_count, is_live, []
        self.is_closed = False

    def __iter__(self):
        views = generate_check_pair((160, 120))
        for index in range(self.frame_count):
            yield StereoFrame(format_frame_name(index), *(np.roll(view, index, 0) for view in views), index=index)

    def close(self):
        self.is_closed = True
