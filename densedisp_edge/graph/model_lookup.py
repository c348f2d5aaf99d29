"""Resolving a model argument: a shipped name, an ONNX file, an engine, or a training or search directory."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from densedisp_edge import models
from densedisp_edge.errors import ModelError
from densedisp_edge.graph.model_file import Model

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "weights.safetensors"
STUDY_FILE = "study.db"
SEARCH_FILE = "search.json"
DEFAULT_SEARCH_DIRECTORY = "dde-search"
ENGINE_SUFFIX = ".engine"
SHIPPED_MODEL_DIRECTORY = Path(models.__file__).parent


def list_shipped_models() -> list[str]:
    """Return the sorted names of the models that are installed with the package."""
    return sorted(path.parent.name for path in SHIPPED_MODEL_DIRECTORY.glob(f"*/{GRAPH_FILE}"))


def get_engine_graph_path(engine_path: Path) -> Path:
    """Return the path of the ONNX graph that is exported together with the engine at `engine_path`."""
    return engine_path.with_name(f"{engine_path.name}.onnx")


def _is_engine_file(model: str | Path) -> bool:
    return Path(model).suffix.lower() == ENGINE_SUFFIX and Path(model).is_file()


def locate_model(model: str | Path) -> Path:
    """Return the path of the ONNX graph of `model`, or raise ModelError if there is none.

    A shipped name takes precedence over a directory of that name. Pass `./fast` or a Path for the directory.
    """
    if isinstance(model, str) and model in list_shipped_models():
        return SHIPPED_MODEL_DIRECTORY / model / GRAPH_FILE
    path = Path(model)
    if path.is_dir():
        if not (path / GRAPH_FILE).is_file():
            raise ModelError(f"{model} contains no {GRAPH_FILE}. If its training or search was interrupted, repeat it.")
        return path / GRAPH_FILE
    if _is_engine_file(path):
        # An engine is executable code, so only the engine cache is deserialized. The graph is the key to that cache.
        if not (graph_path := get_engine_graph_path(path)).is_file():
            raise ModelError(f"{model} needs {graph_path.name} in the same directory. Copy both, or export it again.")
        return graph_path
    if not path.is_file():
        raise ModelError(
            f"'{model}' is neither a file, a directory nor a shipped model ({', '.join(list_shipped_models())})."
        )
    return path


def load_model(model: str | Path) -> Model:
    """Locate and parse `model`, or raise ModelError if it is missing or damaged."""
    return replace(Model.read(locate_model(model), str(model)), is_engine=_is_engine_file(model))


def read_best_trial(search_directory: Path) -> dict[str, Any] | None:
    """Return the best trial's record from the summary of a search, or None if the search has no final model."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        if (search_directory / GRAPH_FILE).exists():
            return json.loads((search_directory / SEARCH_FILE).read_bytes())["pick"]
    return None


def read_search_size(search_directory: Path) -> tuple[int, int] | None:
    """Return the image size (width, height) at which a search measured latency, or None if it has no summary."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        width, height = json.loads((search_directory / SEARCH_FILE).read_bytes())["settings"]["size"]
        return int(width), int(height)
    return None


def _get_search_timestamp(search_directory: Path) -> int:
    """Return when the search wrote its model or, if it has no final model, when it last wrote anything."""
    names = [GRAPH_FILE] if read_best_trial(search_directory) else [SEARCH_FILE, STUDY_FILE]
    paths = [path for name in names if (path := search_directory / name).exists()]
    return max(path.stat().st_mtime_ns for path in paths or [search_directory])


def find_latest_search(directory: Path) -> Path | None:
    """Return the most recent search in `directory` or directly below it, or None if there is no search.

    Raises:
        ModelError: That search has no final model. Neither an older search nor a shipped model replaces it.
    """
    searches = {
        path.parent
        for name in (SEARCH_FILE, STUDY_FILE)
        for path in (*directory.glob(name), *directory.glob(f"*/{name}"))
    }
    # A search with --storage that was killed leaves an empty directory.
    if (default_directory := directory / DEFAULT_SEARCH_DIRECTORY).is_dir():
        searches.add(default_directory)
    if not searches:
        return None
    *earlier, latest = sorted(searches, key=lambda search: (_get_search_timestamp(search), search))
    if not read_best_trial(latest):
        alternatives = [
            *(f"./{search}" for search in reversed(earlier) if read_best_trial(search)),
            *list_shipped_models(),
        ]
        raise ModelError(
            f"The latest search, in ./{latest}, has no final model: it failed, was interrupted or is still running. "
            f"Repeat its `dde search` command, or select another model with --model ({', '.join(alternatives)})."
        )
    return latest


def select_default_model() -> tuple[str, str]:
    """Return the latest search in the working directory or else the default shipped model, and the reason."""
    if search_directory := find_latest_search(Path()):
        return f"./{search_directory}", "the latest search in this directory"
    return models.DEFAULT_MODEL, "the shipped default: this directory has no search"
