from typer.testing import CliRunner

from densedisp_edge.cli import app
from densedisp_edge.data.images import read_raw_image
from densedisp_edge.runtime.remote.device import Device


def test_demo_compares_three_matchers(tmp_path, monkeypatch, isolated_user_directories):
    """This search measures latency through the real local agent, with fewer and shorter runs than the default."""
    measure_latency = Device.measure_latency
    monkeypatch.setattr(
        Device, "measure_latency", lambda device, model, workload, *_: measure_latency(device, model, workload, 0.05)
    )
    monkeypatch.setattr("densedisp_edge.search.evaluator.CONFIRMATION_RUN_COUNT", 1)
    monkeypatch.setattr("densedisp_edge.search.trials.MEDIAN_RUN_INDEX", 0)
    monkeypatch.setattr("densedisp_edge.search.validation.VALIDATION_SCENE_COUNT", 2)
    monkeypatch.chdir(tmp_path)
    output = CliRunner().invoke(app, "demo --trials 1 --steps 5", catch_exceptions=False).output
    assert all(name in output for name in ("found by this search", "shipped (balanced)", "OpenCV SGBM"))
    assert read_raw_image(tmp_path / "dde-demo/demo.png").shape[1] > 2 * 741


def test_demo_names_missing_scikit_image(dde):
    assert "pip install scikit-image" in dde("demo", fails=True, without=("skimage",))
