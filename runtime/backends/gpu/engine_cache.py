"""The cache of networks that passed the parity check on this GPU. Runners without an engine store an empty entry."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from densedisp_edge import __version__
from densedisp_edge.files import get_cache_directory, write_atomically
from densedisp_edge.graph.model_file import Model
from densedisp_edge.runtime.backends.gpu.driver import Gpu
from densedisp_edge.trt_mrf.build import compute_source_digest

logger = logging.getLogger(__name__)

MAX_ENTRIES = 64  # for each backend
CHECKSUM_BYTES = 32


def _compute_key(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def get_timing_cache_path(gpu: Gpu, tensorrt_version: str) -> Path:
    """Return the path of TensorRT's tactic timing cache, which all models share."""
    return get_cache_directory() / "timings" / _compute_key(gpu.name, gpu.cuda_version, tensorrt_version)


class EngineCache:
    """The cache entry of one specialized `model` on one `backend`.

    The file is named `<model key>-<environment key>`. It contains the SHA-256 of the engine, and then the engine.

    Args:
        version: The version of the runner's library.
    """

    def __init__(self, model: Model, backend: str, precision: str, version: str, gpu: Gpu) -> None:
        self._model_key = _compute_key(
            hashlib.sha256(model.proto.SerializeToString(deterministic=True)).digest(), precision
        )
        environment_key = _compute_key(
            gpu.name, gpu.architecture, gpu.cuda_version, version, __version__, compute_source_digest()
        )
        self._path = get_cache_directory() / backend / f"{self._model_key}-{environment_key}"
        self._model_name = model.name

    def read(self) -> bytes | None:
        """Return the engine and mark it as recently used, or return None if it is missing, stale or damaged."""
        try:
            entry = self._path.read_bytes()
        except OSError:
            if any(self._path.parent.glob(f"{self._model_key}-*")):
                logger.warning(
                    f"The cache entry of {self._model_name} is stale: the GPU, a library or densedisp-edge has changed."
                )
            return None
        if hashlib.sha256(engine := entry[CHECKSUM_BYTES:]).digest() != entry[:CHECKSUM_BYTES]:
            logger.warning(f"The cache entry of {self._model_name} is damaged.")
            return None
        with suppress(OSError):
            self._path.touch()
        return engine

    def write(self, engine: bytes) -> None:
        """Store `engine`, and evict the least recently used entries beyond `MAX_ENTRIES`. A failure is only logged."""
        try:
            write_atomically(self._path, hashlib.sha256(engine).digest() + engine)
        except OSError as error:
            logger.warning(
                f"Cannot write to the cache ({error}), so each start will be slow. "
                "Set DDE_CACHE to a writable directory."
            )
        with suppress(OSError):  # another process may evict the same entries
            for evicted in sorted(self._path.parent.glob("*-*"), key=lambda path: -path.stat().st_mtime)[MAX_ENTRIES:]:
                evicted.unlink()
