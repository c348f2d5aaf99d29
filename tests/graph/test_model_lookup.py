import os
import shutil
from pathlib import Path

import pytest

from densedisp_edge import DdeError
from densedisp_edge.graph.model_lookup import find_latest_search, load_model

FINISHED_SEARCH = Path(__file__).parents[1] / "released" / "search-0.4.0"
UNFINISHED_SEARCHES = {
    "failed": {"study.db": "", "search.json": '{"pick": null}'},
    "killed": {"study.db": ""},
    "failed in PostgreSQL": {"search.json": '{"pick": null}'},
    "killed in PostgreSQL": {},
    "with an unrelated model": {"search.json": '{"pick": null}', "model.onnx": ""},
    "model deleted": {"search.json": '{"pick": {"number": 1}}'},
}


def set_timestamps(directory, timestamp):
    for path in (*directory.iterdir(), directory):
        os.utime(path, (timestamp, timestamp))
    return directory


def create_finished_search(directory, timestamp):
    return set_timestamps(shutil.copytree(FINISHED_SEARCH, directory), timestamp)


def create_unfinished_search(directory, timestamp, files):
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_text(content)
    set_timestamps(directory, timestamp)


@pytest.mark.parametrize("files", UNFINISHED_SEARCHES.values(), ids=UNFINISHED_SEARCHES)
def test_find_latest_search_rejects_unfinished_search(tmp_path, monkeypatch, files):
    monkeypatch.chdir(tmp_path)
    assert find_latest_search(Path()) is None
    create_unfinished_search(Path("dde-search"), 2000, files)
    with pytest.raises(DdeError, match=r"\./dde-search, has no final model.*--model \(accurate"):
        find_latest_search(Path())
    create_finished_search(Path("earlier"), 1000)
    with pytest.raises(DdeError, match=r"--model \(\./earlier, accurate"):
        find_latest_search(Path())
    later = create_finished_search(Path("later"), 3000)
    assert find_latest_search(Path()) == later


def test_export_after_failed_search_requires_explicit_model(dde, tmp_path):
    create_unfinished_search(tmp_path / "custom-output", 2000, UNFINISHED_SEARCHES["killed"])
    assert "./custom-output, has no final model" in dde("export model.onnx", fails=True)
    with pytest.raises(DdeError, match=r"contains no model\.onnx"):
        load_model(tmp_path / "custom-output")
    assert not (tmp_path / "model.onnx").exists()
    assert "Wrote model.onnx" in dde("export model.onnx --model fast --size 64x48 --max-disparity 64")
