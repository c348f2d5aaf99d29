"""Commands that use a remote device, through a real OpenSSH server and a real PostgreSQL on loopback."""

import json
import shlex
import signal
import sys
from contextlib import suppress
from urllib.parse import quote

import psutil
import pytest
from typer.testing import CliRunner

import servers
from densedisp_edge import DdeError, __version__
from densedisp_edge.cli import app
from densedisp_edge.graph.model_lookup import load_model
from densedisp_edge.runtime.remote.device import Device
from densedisp_edge.runtime.remote.device_store import save_device

SEARCH = (
    "search --device jetson --backend cpu --threads 1 --size 96x64 --max-disparity 32 --trial-steps 1 --final-steps 1"
)

# These tests need results from the agent, but not precise ones.
SHORT_TIMINGS = """\
from densedisp_edge.runtime.profiling import latency, timing
timing.WARM_UP_SECONDS = latency.RELATIVE_LATENCY_SECONDS = latency.CHECK_INTERVAL_SECONDS = 0
latency.TIMEOUT_FACTOR = latency.SLOW_TIMEOUT_FACTOR = 0
"""


@pytest.fixture
def sshd(tmp_path_factory):
    with servers.run_sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


def write_python_wrapper(path, setup_command, python_options=""):
    """Write a script that runs the shell command `setup_command`, and then this Python."""
    path.write_text(f'#!/bin/sh\n{setup_command}\nexec {shlex.quote(sys.executable)} {python_options} "$@"\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def stored_device(sshd, isolated_user_directories):
    """Store the server as the device "jetson", with short timings."""
    (sshd.directory / "sitecustomize.py").write_text(SHORT_TIMINGS)
    python = write_python_wrapper(sshd.directory / "python", f"export PYTHONPATH={sshd.directory}")
    save_device(Device("jetson", servers.SSH_ALIAS, ssh_config=str(sshd.client_config), python=str(python)))


@pytest.fixture
def run_in_process(tmp_path, isolated_user_directories, monkeypatch):
    """Return a function that runs `dde` in this process, which saves importing torch again, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(arguments):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run_command


def build_add_command(sshd, python=sys.executable):
    options = ["--ssh-config", str(sshd.client_config), "--python", str(python)]
    return shlex.join(["device", "add", "jetson", servers.SSH_ALIAS, *options])


def list_agent_processes(sshd):
    """Return the agents under `sshd`, and the children that they forked for jobs."""
    agents, jobs = [], []
    for process in psutil.Process(sshd.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            command = process.cmdline()
            if command[1:2] == ["-m"]:
                (jobs if process.parent().cmdline() == command else agents).append(process)
    return agents, jobs


def wait_for_job(sshd):
    return servers.wait_until(lambda: list_agent_processes(sshd)[1])[0]


def read_until(process, text):
    for line in process.stdout:
        if text in line:
            return line.strip()
    pytest.fail(f"the process ended without printing {text!r}: {process.stderr.read()}")


def test_device_is_checked_stored_and_removed(dde, tmp_path, sshd):
    python = write_python_wrapper(tmp_path / "my py'thon; $(touch $0.ran) é", "echo Hi; export CUDA_VISIBLE_DEVICES=")
    assert "--python" in dde(build_add_command(sshd, tmp_path / "missing"), fails=True)
    assert "no device yet" in dde("device list")
    assert "on the cpu backend" in dde(build_add_command(sshd, python), without=("torch",))
    assert python.name in dde("device list")
    assert "--overwrite" in dde(build_add_command(sshd), fails=True)
    dde("device remove jetson")
    assert "no device yet" in dde("device list")


def test_device_with_another_version_is_rejected(dde, tmp_path, sshd):
    hint = f"and this machine has {__version__}. Install the same version on both."

    # Version 0.5.0 has its agent in runtime.boards, and no runtime.remote.
    (package := tmp_path / "site" / "densedisp_edge" / "runtime" / "boards").mkdir(parents=True)
    for directory in (package, *package.parents[:2]):
        (directory / "__init__.py").touch()
    python = write_python_wrapper(tmp_path / "python", f"export PYTHONPATH={tmp_path}/site", "-S")
    error = dde(build_add_command(sshd, python), fails=True)
    assert f"jetson has another version of densedisp-edge, {hint}" in error

    (tmp_path / "sitecustomize.py").write_text("import densedisp_edge; densedisp_edge.__version__ = '99.0'")
    write_python_wrapper(python, f"export PYTHONPATH={tmp_path}")
    assert f"jetson has densedisp-edge 99.0, {hint}" in dde(build_add_command(sshd, python), fails=True)


def test_export_is_verified_and_profiled_on_device(dde, start_dde, tmp_path, sshd, stored_device):
    export = "export model.onnx --device jetson --size 160x96 --max-disparity 32"
    assert "dde device add other" in dde(export.replace("jetson", "other"), fails=True)
    failing_export = start_dde(export)
    wait_for_job(sshd).kill()
    assert "failed on jetson" in failing_export.communicate()[1]
    assert not (tmp_path / "model.onnx").exists()
    assert "On jetson, stock onnxruntime agrees" in dde(export)
    assert load_model(tmp_path / "model.onnx").size == (160, 96)
    assert "on jetson" in dde("profile --device jetson --model model.onnx --seconds 0.05")
    assert json.loads((tmp_path / "report.json").read_text())["runs"][0]["size"] == [160, 96]


def test_ssh_failures_have_specific_errors(dde, sshd):
    add_command = build_add_command(sshd)
    (sshd.directory / "authorized_keys").write_text("")
    assert "ssh-copy-id" in dde(add_command, fails=True)
    sshd.set_known_host_key("")
    assert f"host key of {servers.SSH_ALIAS} is not known" in dde(add_command, fails=True)
    sshd.set_known_host_key(servers.generate_key(sshd.directory / "other_host"))
    assert f"host key of {servers.SSH_ALIAS} has changed" in dde(add_command, fails=True)
    sshd.process.terminate()
    sshd.process.wait()
    assert "Cannot reach jetson" in dde(add_command, fails=True)
    assert "no device yet" in dde("device list")


def test_search_keeps_finished_trials_through_failures(run_in_process, start_dde, tmp_path, pairs, sshd, stored_device):
    command = f"{SEARCH} --data data --trials 5"
    search = start_dde(command)
    trial_lines = [read_until(search, "Trial 1")]

    wait_for_job(sshd).parent().parent().kill()  # the server's end of the connection
    assert "Lost the connection to jetson" in search.stderr.readline()
    trial_lines.append(read_until(search, "Trial 2"))
    for trial_number, signal_number in ((3, signal.SIGSEGV), (4, signal.SIGKILL)):
        wait_for_job(sshd).send_signal(signal_number)
        trial_lines.append(read_until(search, f"Trial {trial_number}"))
    assert "crashed (Segmentation fault)" in trial_lines[2]
    assert "memory" in trial_lines[3]

    wait_for_job(sshd).suspend()
    search.kill()
    servers.wait_until(lambda: not any(list_agent_processes(sshd)))
    assert "Resuming after 4 trials" in run_in_process(command)
    trials = json.loads((tmp_path / "dde-search/search.json").read_text())["trials"]
    assert [trial["number"] for trial in trials] == [1, 2, 3, 4, 5]
    for line, trial in zip(trial_lines, trials, strict=False):
        assert (trial.get("fault") or f"{trial['bad_percent']:.2f}% bad") in line
    assert trials[4]["parent"] in (1, 2)


def test_two_workers_share_study_and_weights(run_in_process, start_dde, tmp_path, pairs, stored_device, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with servers.run_postgres() as port:
        url = f"postgresql://robot:{quote(servers.PASSWORD, safe='')}@127.0.0.1:{port}/postgres"
        command = f"{SEARCH} --storage {url} --trials 3"
        workers = [start_dde(f"{command} --data data --worker") for _ in range(2)]
        outputs = [worker.communicate() for worker in workers]
        assert [worker.returncode for worker in workers] == [0, 0], outputs
        assert all("Trial " in stdout for stdout, _ in outputs)
        assert not (tmp_path / "dde-search").exists()

        pairs.rename(tmp_path / "copy")  # as on another machine
        texts = [*outputs[0], *outputs[1], run_in_process(f"{command} --data copy")]
        wrong_password_url = url.replace("rd@", "rds@")
        with pytest.raises(DdeError, match="password authentication failed") as error:
            run_in_process(f"{SEARCH} --storage {wrong_password_url} --overwrite --data copy")
        texts.append(str(error.value))

    trials = json.loads((tmp_path / "dde-search/search.json").read_text())["trials"]
    assert [trial["number"] for trial in trials] in ([1, 2, 3], [1, 2, 3, 4])
    assert len({trial["architecture"] for trial in trials}) == len(trials)
    assert all((tmp_path / f"dde-search/trials/{trial['number']}/weights.safetensors").exists() for trial in trials)
    texts += [path.read_text("latin-1") for path in (tmp_path / "dde-search").glob("*.*")]
    assert not any("s3cret" in text for text in texts)
