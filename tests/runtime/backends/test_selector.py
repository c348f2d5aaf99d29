"""The backend registry, and the fallback of `auto`."""

import numpy as np
import pytest

from densedisp_edge import Stereo
from densedisp_edge.errors import SetupError
from densedisp_edge.runtime.backends import registry, selector
from densedisp_edge.runtime.backends.cpu.backend import CpuBackend


class BrokenBackend(CpuBackend):
    name = "broken"

    def compile_network(self, size):
        raise SetupError("It is out of memory.")


class BrokenSpec(registry.BackendSpec):
    def load_class(self):
        return BrokenBackend


@pytest.fixture
def broken_first_backend(monkeypatch):
    backends = {"broken": BrokenSpec("", uses_gpu=False, supports_paper_networks=True), **registry.BACKENDS}
    monkeypatch.setattr(selector, "is_gpu_expected", lambda: False)
    monkeypatch.setattr(selector, "BACKENDS", backends)
    monkeypatch.setattr(registry, "BACKEND_CHOICES", ("auto", *backends))


@pytest.mark.parametrize("name", registry.BACKENDS)
def test_registered_class_compiles_networks(name):
    assert callable(registry.BACKENDS[name].load_class().compile_network)


def test_auto_falls_back_and_logs_the_cause(broken_first_backend, caplog):
    stereo = Stereo("fast")
    assert stereo.backend.name == "broken"
    assert stereo(*np.zeros((2, 32, 64), np.uint8)).disparity.shape == (32, 64)
    assert stereo.backend.name == "cpu"
    assert "broken failed. It is out of memory." in caplog.text


def test_named_backend_does_not_fall_back(broken_first_backend):
    with pytest.raises(SetupError, match="out of memory"):
        Stereo("fast", backend="broken").plan((64, 32))
