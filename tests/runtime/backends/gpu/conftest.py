"""With a GPU, these tests run directly. Without one, each is forwarded to a pytest process on the emulated GPU."""

import os
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import pytest

import emulation
from densedisp_edge.trt_mrf.bindings import load_library

IS_EMULATOR_PROCESS = emulation.CONNECTION_VARIABLE in os.environ
PROCESS_KEY = pytest.StashKey[emulation.EmulatorProcess]()


class ForwardedTest(pytest.Item):
    """Runs the test of the same name in the emulator process, and reports its outcome."""

    def runtest(self):
        if not emulation.IS_SUPPORTED:
            pytest.skip(f"there is no GPU, and {emulation.REQUIREMENTS}")
        stash = self.config.stash
        if PROCESS_KEY not in stash:
            stash[PROCESS_KEY] = emulation.EmulatorProcess(self.config.cache, self.path.parent)
            self.config.add_cleanup(stash[PROCESS_KEY].close)
        phases = stash[PROCESS_KEY].run_test(self.path.name, self.name)
        if failures := [message for outcome, message in phases if outcome == "failed"]:
            pytest.fail("\n".join(failures), pytrace=False)
        if reasons := [message for outcome, message in phases if outcome == "skipped"]:
            pytest.skip(reasons[0])
        assert [outcome for outcome, _ in phases] == ["passed"] * 3  # setup, call and teardown

    def reportinfo(self):
        return self.path, 0, self.name


class TestServer:
    """The plugin that replaces pytest's test loop in the emulator process."""

    def pytest_runtestloop(self, session):
        items = {(item.path.name, item.name): item for item in session.items}
        connection = Connection(int(os.environ[emulation.CONNECTION_VARIABLE]))
        while True:
            try:
                item = items[connection.recv()]
            except EOFError:
                return True
            self._phases = []
            # The next test is unknown, so only session-scoped fixtures stay alive.
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=session)
            connection.send(self._phases)

    def pytest_runtest_logreport(self, report):
        sections = [f"{title}:\n{text}" for title, text in report.sections]
        message = (
            report.longrepr[2].removeprefix("Skipped: ")
            if report.skipped
            else "\n".join([report.longreprtext, *sections])
        )
        self._phases.append((report.outcome, message))


def pytest_configure(config):
    if IS_EMULATOR_PROCESS:
        config.pluginmanager.register(TestServer())


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    items = yield
    if emulation.IS_ENABLED and not IS_EMULATOR_PROCESS and isinstance(items, list):
        return [ForwardedTest.from_parent(collector, name=item.name) for item in items]
    return items


@pytest.fixture(params=["ascending", "descending"] if emulation.IS_ENABLED else ["hardware"])
def thread_order(request):
    """Schedule the emulated threads in each order, which exposes missing barriers."""
    if emulation.IS_ENABLED:
        emulation.set_thread_order(request.param == "descending")
        request.addfinalizer(lambda: emulation.set_thread_order(False))


@pytest.fixture
def device(monkeypatch):
    """Return the torch device on which the kernels run. The emulated GPU's memory is the host's."""
    import torch

    from densedisp_edge.nn import cuda

    if not emulation.IS_ENABLED:
        if torch.version.cuda is None:
            pytest.skip("needs a CUDA build of torch")
        return "cuda"
    library = load_library(Path(os.environ["DDE_PLUGIN"]))
    monkeypatch.setattr(cuda, "is_on_gpu", lambda _: True)
    monkeypatch.setattr(cuda, "_load_device_library", lambda _: library)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    return "cpu"
