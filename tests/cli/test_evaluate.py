import fcntl
import os

import pytest
from typer.testing import CliRunner

from densedisp_edge import DdeError
from densedisp_edge.cli import app


@pytest.mark.parametrize(
    ("option", "lock_name"), [("--json scores.json", ".scores.json.lock"), ("--pictures errors", "errors")]
)
def test_eval_rejects_locked_output(tmp_path, pairs, monkeypatch, option, lock_name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "errors").mkdir()
    (tmp_path / ".scores.json.lock").touch()
    descriptor = os.open(lock_name, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with pytest.raises(DdeError, match="Another dde process"):
            CliRunner().invoke(app, f"eval --data data {option}", catch_exceptions=False)
    finally:
        os.close(descriptor)
    assert not (tmp_path / "scores.json").exists()
    assert not list((tmp_path / "errors").iterdir())
