"""The cases and the error handling of a profile, with a mock device."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from densedisp_edge.errors import CandidateError, DeviceConnectionError
from densedisp_edge.runtime.remote.profiler import Profiler
from densedisp_edge.runtime.system_info import read_system_info

CPU_RUN = {"backend": "cpu"}


def create_device(outcomes, gpu=""):
    device = Mock(destination=None)
    device.get_system_info.return_value = replace(read_system_info(), gpu=gpu)
    device.profile_model.side_effect = outcomes
    return device


def test_precisions_multiply_only_engine_cases(scene):
    device = create_device([CPU_RUN] * 3)
    Profiler(["fast"], ["tensorrt", "cpu"], ["fp16", "int8"]).run(device, (scene.left, scene.right), (64, 48))
    titles = [call.args[-1] for call in device.profile_model.call_args_list]
    assert titles[:2] == ["fast (tensorrt, fp16, 64x48)", "fast (tensorrt, int8, 64x48)"]
    assert [title.startswith("fast (cpu") for title in titles[2:]] == [True]


def test_finished_runs_survive_failure_and_lost_connection(scene):
    profiler = Profiler(["fast"], sizes=[(64, height) for height in (32, 40, 48, 56)])
    device = create_device([CandidateError("It crashed."), CPU_RUN, DeviceConnectionError("Unreachable.")])
    _, runs, errors = profiler.run(device, (scene.left, scene.right), (64, 48))
    assert (runs, errors) == ([CPU_RUN], ["It crashed.", "It stopped after 2 of 4 runs. Unreachable."])
    with pytest.raises(DeviceConnectionError):
        profiler.run(create_device([DeviceConnectionError()]), (scene.left, scene.right), (64, 48))


def test_idle_local_gpu_warning_names_a_valid_command(scene, caplog):
    Profiler(["fast"]).run(create_device([CPU_RUN], gpu="Orin"), (scene.left, scene.right), (64, 48))
    assert "The GPU was idle. `dde doctor` shows why." in caplog.text
