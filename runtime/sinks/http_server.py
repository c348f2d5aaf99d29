"""The HTTP server of the live page. Clients poll for the newest frame, so a slow client delays nothing."""

import getpass
import ipaddress
import json
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from densedisp_edge.errors import SetupError
from densedisp_edge.limits import check_count
from densedisp_edge.report.templates import render_template
from densedisp_edge.runtime.bounded_queue import lower_thread_priority

DEFAULT_PORT = 8765
MAX_CONNECTIONS = 32
FINAL_RESPONSE_TIMEOUT_SECONDS = 5.0
BACKGROUND_POLL_SECONDS = 1.2  # a browser runs the timers of a hidden page once a second
RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; connect-src 'self'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


class _RequestHandler(BaseHTTPRequestHandler):
    server: "LiveViewServer"
    timeout = 10

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        # Another Host header means DNS rebinding: a website has pointed its own name at this machine.
        if self.server.is_loopback and not _is_loopback(urlsplit(f"//{self.headers.get('Host', '')}").hostname):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the page as localhost")
        elif url.path == "/":
            self._send_text("text/html", self.server.page)
        elif url.path == "/frame":
            self.server.was_polled = True
            final_response = self.server.final_response
            response = final_response or self.server.build_response(dict(parse_qsl(url.query)))
            self._send_text("application/json", json.dumps(response))
            if final_response:
                self.server.final_response_sent.set()
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _send_text(self, content_type: str, text: str) -> None:
        self.send_response(HTTPStatus.OK)
        for name, value in {"Content-Type": f"{content_type}; charset=utf-8", **RESPONSE_HEADERS}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        """Disable the access log."""


class LiveViewServer(ThreadingHTTPServer):
    """Serves live.html at `/`, and its JSON updates at `/frame`, inside a `with` block.

    Args:
        host: The address to listen on.
        port: None for DEFAULT_PORT, or 0 for any free port.
        build_response: Maps the query parameters of `/frame` to the JSON object. live.html documents the keys of both.

    Raises:
        SetupError: The address cannot be bound.
    """

    def __init__(
        self, host: str, port: int | None, build_response: Callable[[Mapping[str, str]], Mapping[str, object]]
    ) -> None:
        port = DEFAULT_PORT if port is None else port
        check_count(port, "--view-port", 0, 65535)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.is_loopback, self.build_response = _is_loopback(host), build_response
        self.page = render_template("live.html")
        self.was_polled, self.final_response_sent = False, threading.Event()
        self.final_response: Mapping[str, object] | None = None
        self._connection_slots = threading.Semaphore(MAX_CONNECTIONS)
        try:
            super().__init__((host, port), _RequestHandler)
        except OSError as error:
            raise SetupError(
                f"Cannot serve the page on {host}, port {port} ({error.strerror}). "
                "Choose another --view-port or --view-host."
            ) from error

    def __enter__(self) -> "LiveViewServer":
        def serve_requests() -> None:
            lower_thread_priority()  # the request threads inherit it
            self.serve_forever(0.1)

        threading.Thread(target=serve_requests, name="dde-http", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def publish_final_response(self, response: Mapping[str, object]) -> None:
        """Answer every further poll with `response`, and wait until the open pages have had time to fetch it.

        It returns at once if no page was ever opened, and after FINAL_RESPONSE_TIMEOUT_SECONDS if none polls again.
        """
        self.final_response = response
        if self.was_polled and self.final_response_sent.wait(FINAL_RESPONSE_TIMEOUT_SECONDS):
            time.sleep(BACKGROUND_POLL_SECONDS)

    def verify_request(self, *_: object) -> bool:
        """Refuse a connection while MAX_CONNECTIONS are open."""
        return self._connection_slots.acquire(blocking=False)

    def finish_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        """Handle a request, and release its connection slot."""
        try:
            with suppress(OSError, ValueError):  # the client disconnected, or its URL is malformed
                super().finish_request(request, client_address)
        finally:
            self._connection_slots.release()

    @property
    def url_message(self) -> str:
        """The page's URL, with an SSH tunnel command for a loopback address, and otherwise a warning."""
        host, port = str(self.server_address[0]), self.server_port
        host = socket.gethostname() if ipaddress.ip_address(host).is_unspecified else host
        host = f"[{host}]" if ":" in host else host
        if not self.is_loopback:
            return f"Live page: http://{host}:{port}/ It has no login: anyone who can reach this port sees the cameras."
        tunnel_command = f"ssh -N -L {port}:{host}:{port} {getpass.getuser()}@{socket.gethostname()}"
        return f"Live page: http://{host}:{port}/ From another machine, first run: {tunnel_command}"
