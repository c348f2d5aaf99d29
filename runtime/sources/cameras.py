"""A rig's cameras as a live frame source. Each camera has its own thread, and is reopened when it fails."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from densedisp_edge.errors import InputError, SetupError
from densedisp_edge.runtime.bounded_queue import BoundedQueue
from densedisp_edge.runtime.frame import DEFAULT_FRAME_RATE, StereoFrame, format_frame_name
from densedisp_edge.runtime.sources.addresses import Address, AddressKind
from densedisp_edge.runtime.sources.base import FrameSource, SourceStatistics, extract_views
from densedisp_edge.runtime.sources.capture import CaptureMode, capture_frames
from densedisp_edge.runtime.sources.devices import find_persistent_path
from densedisp_edge.runtime.sources.frame_timing import STALE_PERIODS, STALL_SECONDS
from densedisp_edge.runtime.sources.recording import is_recording, list_recording_files, read_recording
from densedisp_edge.runtime.sources.synchronizer import FrameSynchronizer

REOPEN_DELAY_SECONDS = 0.5
FIRST_FRAME_TIMEOUT_SECONDS = 30.0
CLOSE_TIMEOUT_SECONDS = 10.0
# A camera whose frames are all stale for longer than both limits is reopened, which discards its backlog.
MAX_LAG_SECONDS, MAX_LAG_FRAMES = 3.0, 15

logger = logging.getLogger(__name__)


class CameraSource(FrameSource):
    """The newest synchronized pair of two cameras, or of one side-by-side camera.

    Videos and raw recordings are replayed in real time, as if they were cameras.

    Args:
        addresses: One or two cameras.
        mode: The requested capture mode.
        max_skew: The maximum difference in seconds between a pair's capture times. None means about half a period.

    Attributes:
        mode: After `open`, its size is the actual one, or None for cameras whose mode cannot be set.
        is_replay: Whether the addresses are files.
    """

    is_live = True

    def __init__(self, addresses: Sequence[Address], mode: CaptureMode, max_skew: float | None) -> None:
        self.is_replay = addresses[0].kind == AddressKind.FILE
        if self.is_replay != (addresses[-1].kind == AddressKind.FILE):
            raise InputError(f"One of {addresses[0]} and {addresses[1]} is a file. Give two files or two cameras.")
        self.addresses, self.mode = addresses, mode
        targets = [Path(address.target) for address in addresses if self.is_replay]
        self.paths = [path for target in targets for path in (target, *list_recording_files(target))]
        self.synchronizer = FrameSynchronizer(max_skew)
        self._frame_queue: BoundedQueue[StereoFrame] = BoundedQueue(drop_oldest=True)
        # It holds no items: `open` waits until it is closed, and receives any error through it.
        self._open_signal: BoundedQueue[None] = BoundedQueue(drop_oldest=True)
        self._warnings: dict[Address | None, str] = {}  # the key None is for the pair as a whole
        self._restart_requests = set[int]()  # indices of cameras
        self._first_images: list[np.ndarray | None] = [None] * len(addresses)
        self._last_image_times = [0.0] * len(addresses)
        self._start_time = self._last_pair_time = self._skew = 0.0
        self._pair_count = self._finished_camera_count = 0
        self._lock, self._stop_event, self._start_event = threading.Lock(), threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def open(self) -> StereoFrame | None:
        """Start the cameras, and return the first image of each as a frame, or None if `stop` was called.

        Raises:
            SetupError: A camera cannot be opened, or sends no frame within FIRST_FRAME_TIMEOUT_SECONDS.
            InputError: A camera's frames do not have the requested size.
        """
        threads = [
            threading.Thread(target=self._run_camera, args=(camera_index,), name="dde-camera", daemon=True)
            for camera_index in range(len(self.addresses))
        ] + [threading.Thread(target=self._run_watchdog, name="dde-watchdog", daemon=True)]
        for thread in threads:
            thread.start()
        self._threads = threads  # `close` may run on another thread, and can join only started threads
        list(self._open_signal)
        if self._stop_event.is_set():
            return None
        images = [image for image in self._first_images if image is not None]
        sizes = [(image.shape[1], image.shape[0]) for image in images]
        for address, size in zip(self.addresses, sizes, strict=True):
            if self.mode.size not in (None, size):
                raise InputError(
                    "Camera {} gives {}x{}, not {}x{}. ".format(address, *size, *self.mode.size or ())
                    + "Set --size to a size that it supports. A network camera's size is set on the camera."
                )
        self.mode = replace(self.mode, size=sizes[0] if self.addresses[0].is_configurable else None)
        return self._create_frame(images, time.monotonic())

    def __iter__(self) -> Iterator[StereoFrame]:
        """Open the cameras if necessary, and start pairing. Iteration blocks while a camera is stalled."""
        if not self._threads:
            self.open()
        self._start_time = self._last_pair_time = time.monotonic()
        self._start_event.set()
        return iter(self._frame_queue)

    def get_statistics(self) -> SourceStatistics:
        """Return the latest skew, the drop counts and the watchdog's current warnings."""
        warnings = tuple(self._warnings.values())
        return SourceStatistics(self._skew, self._frame_queue.dropped_count, self.synchronizer.unpaired_count, warnings)

    def restart_cameras(self, source_indices: Sequence[int]) -> None:
        """Make each camera's thread reopen it at its next frame. A replayed file continues."""
        self._restart_requests.update(index % len(self.addresses) for index in source_indices)

    def stop(self) -> None:
        """Tell the threads to end, and unblock `open` and the iteration."""
        self._stop_event.set()
        self._start_event.set()
        self._frame_queue.close()
        self._open_signal.close()

    def close(self) -> None:
        """Stop, and wait for the threads to release the cameras."""
        self.stop()
        for thread in self._threads:
            thread.join(CLOSE_TIMEOUT_SECONDS)

    def _create_frame(self, images: Sequence[np.ndarray], timestamp: float) -> StereoFrame:
        views = extract_views(images, (f"Camera {self.addresses[0]}", f"camera {self.addresses[-1]}"))
        return StereoFrame(format_frame_name(self._pair_count), *views, timestamp, index=self._pair_count)

    def _run_camera(self, camera_index: int) -> None:
        try:
            (self._replay_file if self.is_replay else self._capture_with_reopening)(camera_index)
        except Exception as error:
            self._open_signal.close(error)
            self._frame_queue.close(error)
        with self._lock:
            self._finished_camera_count += 1
            if self._finished_camera_count == len(self.addresses):
                self._frame_queue.close()

    def _store_first_image(self, camera_index: int, image: np.ndarray) -> None:
        self._first_images[camera_index] = image
        if all(first_image is not None for first_image in self._first_images):
            self._open_signal.close()

    def _replay_file(self, camera_index: int) -> None:
        from densedisp_edge.runtime.sources.video_reader import VideoReader  # PyAV is slow to import

        path = Path(self.addresses[camera_index].target)
        if path.is_dir() and not (is_recording(path) and len(self.addresses) == 1):
            raise InputError(f"{path} is not a recording from --save raw. For directories of images, omit --camera.")
        for timestamp, image in read_recording(path) if path.is_dir() else VideoReader(path).read_frames():
            if self._first_images[camera_index] is None:
                self._store_first_image(camera_index, image)
                self._start_event.wait()
            with self._lock:  # if decoding is slower than real time, playback slows down
                self._start_time = max(self._start_time, time.monotonic() - timestamp - 1 / self.frame_rate)
            if self._stop_event.wait(self._start_time + timestamp - time.monotonic()):
                return
            self._submit_image(camera_index, timestamp, image)
        if self._first_images[camera_index] is None:
            raise InputError(f"{path} holds no frames. Record it again.")

    def _capture_with_reopening(self, camera_index: int) -> None:
        """Raise if the camera never sends a frame. Once it has sent one, reopen it after every failure."""
        address = self.addresses[camera_index]
        # A reconnected device can get another number, or the other camera's, so it is reopened by its port.
        if address.kind == AddressKind.DEVICE and (port_path := find_persistent_path(address.target)):
            address = replace(address, target=str(port_path), name=str(address))
        while not self._stop_event.is_set():
            try:
                self._capture_until_failure(camera_index, address)
            except SetupError:
                if self._first_images[camera_index] is None:
                    raise
            self._stop_event.wait(REOPEN_DELAY_SECONDS)

    def _capture_until_failure(self, camera_index: int, address: Address) -> None:
        stale_times: list[float] = []  # the arrival time of each stale frame since the last current frame
        for frame in capture_frames(address, self.mode):
            if camera_index in self._restart_requests:
                self._restart_requests.discard(camera_index)
                return
            stale_times = [] if frame else [*stale_times, time.monotonic()]
            is_lagging = len(stale_times) > MAX_LAG_FRAMES and stale_times[-1] - stale_times[0] > MAX_LAG_SECONDS
            if self._stop_event.is_set() or is_lagging:
                return
            if frame:
                if self._first_images[camera_index] is None:
                    self._store_first_image(camera_index, frame[1])
                self._submit_image(camera_index, *frame)

    def _submit_image(self, camera_index: int, timestamp: float, image: np.ndarray) -> None:
        if image.shape != getattr(self._first_images[camera_index], "shape", None):
            raise InputError(
                f"Camera {self.addresses[camera_index]} changed its size to {image.shape[1]}x{image.shape[0]}. "
                "Restore the size, or start again."
            )
        with self._lock:
            self._last_image_times[camera_index] = time.monotonic()
            self.synchronizer.update_period(camera_index, timestamp)
            period = max(self.synchronizer.periods)  # the slower camera limits the pairs
            self.frame_rate = 1 / period if period else DEFAULT_FRAME_RATE
            if not self._start_event.is_set():
                return
            if len(self.addresses) == 1:
                self._publish_pair([image], timestamp, 0.0)
            else:
                for pair_timestamp, skew, *images in self.synchronizer.add_image(camera_index, timestamp, image):
                    self._publish_pair(images, pair_timestamp, skew)

    def _publish_pair(self, images: Sequence[np.ndarray], timestamp: float, skew: float) -> None:
        timestamp = min(self._start_time + timestamp, time.monotonic()) if self.is_replay else timestamp
        self._frame_queue.put(self._create_frame(images, timestamp))
        self._pair_count += 1
        self._skew, self._last_pair_time = skew, time.monotonic()

    def _detect_problems(self) -> Iterator[tuple[Address | None, str]]:
        """Yield the key and the message of each entry of `_warnings`."""
        cutoff = time.monotonic() - STALL_SECONDS - STALE_PERIODS / self.frame_rate
        last_times = zip(self.addresses, self._last_image_times, strict=True)
        stalled_addresses = [address for address, last_time in last_times if last_time < cutoff]
        for address in () if self.is_replay else stalled_addresses:
            yield address, f"Camera {address} has stalled or is unplugged. Reopening it."
        if not stalled_addresses and self._last_pair_time < cutoff - STALL_SECONDS:
            limit = f"{1000 * self.synchronizer.max_skew:.1f} ms"
            yield None, f"No two frames are within {limit} of each other. Synchronise the cameras, or raise --max-skew."

    def _run_watchdog(self) -> None:
        deadline = time.monotonic() + FIRST_FRAME_TIMEOUT_SECONDS
        while not self._stop_event.wait(0.1):
            for address, image in zip(self.addresses, self._first_images, strict=True):
                if image is None and time.monotonic() > deadline:
                    cause = f"Camera {address} sent no current frame in {FIRST_FRAME_TIMEOUT_SECONDS:g} s."
                    self._open_signal.close(SetupError(f"{cause} Check it, or lower --size or --fps."))
            previous_warnings = self._warnings
            self._warnings = dict(self._detect_problems()) if self._start_event.is_set() else {}
            if self._stop_event.is_set():
                return
            for key in self._warnings.keys() - previous_warnings.keys():
                logger.warning(self._warnings[key])
            for key in previous_warnings.keys() - self._warnings.keys() - {None}:
                logger.warning(f"Camera {key} is back.")
                self._last_pair_time = time.monotonic()
