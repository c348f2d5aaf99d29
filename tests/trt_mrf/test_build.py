import ctypes
import re
import shutil

import pytest

from densedisp_edge.errors import SetupError
from densedisp_edge.trt_mrf import bindings, build

needs_nvcc = pytest.mark.skipif(build.find_nvcc() is None, reason="needs nvcc")


@needs_nvcc
def test_library_builds_for_orin_and_thor_without_spills(tmp_path, monkeypatch):
    path = tmp_path / "kernels.so"
    report = build.compile_library([87, 110], path)
    assert set(re.findall(r"for 'sm_(\d+)'", report)) == {"87", "110"}
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}

    library = bindings.load_library(path)  # this needs every declared function, but no driver
    parameters = bindings.MatchParameters(
        channel_count=8, rows=100, columns=100, label_count=64, direction_count=4, iteration_count=1, is_sequential=1
    )
    assert library.dde_get_match_workspace_size(parameters) > (1 + 2 + 2) * 100 * 100 * 64
    parameters.label_count = 513
    assert library.dde_get_match_workspace_size(parameters) == 0
    with pytest.raises(ctypes.ArgumentError):
        library.dde_get_match_workspace_size(bindings.Size(100, 100))
    monkeypatch.setattr(bindings, "compute_source_digest", lambda: "other digest")
    with pytest.raises(SetupError, match="another version"):
        bindings.load_library(path)


@needs_nvcc
def test_compile_library_names_unknown_architecture(tmp_path):
    with pytest.raises(SetupError, match="sm_11"):
        build.compile_library([11], tmp_path / "kernels.so")


@pytest.mark.parametrize("edited_file", ["include/dde_mrf.h", "kernels/match.cuh", "tensorrt/match_plugin.cpp"])
def test_source_digest_covers_every_directory(edited_file, tmp_path, monkeypatch):
    original_digest, compute_uncached_digest = build.compute_source_digest(), build.compute_source_digest.__wrapped__
    monkeypatch.setattr(build, "SOURCE_DIRECTORY", shutil.copytree(build.SOURCE_DIRECTORY, tmp_path / "sources"))
    assert compute_uncached_digest() == original_digest
    (build.SOURCE_DIRECTORY / edited_file).write_text("")
    assert compute_uncached_digest() != original_digest


def test_cached_library_is_built_once_and_plugin_is_reused(isolated_user_directories, monkeypatch, tmp_path):
    builds = []

    def compile_library(architectures, output_path, tensorrt_headers):
        builds.append((*architectures, tensorrt_headers))
        output_path.touch()

    monkeypatch.setattr(build, "compile_library", compile_library)
    monkeypatch.setattr(build, "SYSTEM_INCLUDE_DIRECTORIES", [tmp_path])
    monkeypatch.delenv("TENSORRT_INCLUDE_DIR", raising=False)
    monkeypatch.delenv("DDE_PLUGIN", raising=False)
    assert build.get_cached_library(87) == build.get_cached_library(87) != build.get_cached_library(110)
    with pytest.raises(SetupError, match="libnvinfer-headers-dev"):
        build.get_cached_library(87, with_plugin=True)
    (tmp_path / build.TENSORRT_HEADER).touch()
    assert build.get_cached_library(87, with_plugin=True) == build.get_cached_library(87)
    assert builds == [(87, None), (110, None), (87, tmp_path)]
