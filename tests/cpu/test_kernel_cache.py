import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import densedisp_edge
from densedisp_edge.cpu import kernel_cache

PACKAGE_DIRECTORY = Path(densedisp_edge.__file__).parent
# The kernel depends on a constant through two imports, and on a class in a sibling module that it does not import.
SAMPLE_MODULES = {
    "kernels/__init__.py": "",
    "kernels/entry.py": """
from densedisp_edge.cpu.simd import kernel, overridable
from densedisp_edge.helpers import scaling

@overridable
def get_value(operand):
    return 0

@kernel
def compute(operand):
    return scaling.scale(get_value(operand))
""",
    "kernels/operands.py": """
from typing import NamedTuple

class Operand(NamedTuple):
    value: int

    def get_value(self):
        return self.value + 1

OPERAND = Operand(2)
""",
    "helpers/__init__.py": "",
    "helpers/scaling.py": """
from densedisp_edge.cpu.simd import inlined
from densedisp_edge.gains import (
    GAIN,
)

@inlined
def scale(value):
    return value * GAIN
""",
    "helpers/unrelated.py": "UNUSED = 1",
    "gains.py": "GAIN = 10",
}
SCRIPT = """
from densedisp_edge.kernels.entry import compute
from densedisp_edge.kernels.operands import OPERAND
print(compute(OPERAND), sum(compute.stats.cache_hits.values()))
"""


@pytest.fixture
def package(tmp_path):
    """Return a package directory that contains a copy of `densedisp_edge.cpu` and the sample modules."""
    directory = tmp_path / "densedisp_edge"
    shutil.copytree(PACKAGE_DIRECTORY / "cpu", directory / "cpu", ignore=shutil.ignore_patterns("__pycache__"))
    for name, source in {"__init__.py": "", **SAMPLE_MODULES}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(source)
    return directory


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run_kernel(package):
    """Return the kernel's result in a new process, and whether it was loaded from the cache."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    stdout = subprocess.check_output([sys.executable, "-B", "-c", SCRIPT], cwd=package.parent, env=environment)
    result, cache_hits = map(int, stdout.split())
    return result, cache_hits == 1


def test_kernel_recompiles_only_after_edits_to_its_sources(package):
    assert run_kernel(package) == (30, False)
    replace_text(package / "helpers/unrelated.py", "1", "2")
    assert run_kernel(package) == (30, True)
    replace_text(package / "gains.py", "10", "20")
    assert run_kernel(package) == (60, False)
    # The previous cache index refers to the old class name, so it cannot be unpickled.
    replace_text(package / "kernels/operands.py", "Operand", "RenamedOperand")
    replace_text(package / "kernels/operands.py", "+ 1", "+ 2")
    assert run_kernel(package) == (80, False)
    assert sorted(path.suffix for path in (package / "kernels/__pycache__").iterdir()) == [".nbc", ".nbi"]


def test_remove_superseded_files_preserves_current_and_other_files(tmp_path):
    preserved_names = ["sweep.cpython-314.pyc", "sweep.sweep_abc-1.py310.nbi", "sweep.sweep_abc-1.py314.1.nbc"]
    for name in [*preserved_names, "sweep.sweep_0.5.0-1.py314.nbi", "sweep.sweep_def-1.py314.1.nbc"]:
        (tmp_path / name).touch()
    kernel_cache.remove_superseded_files(tmp_path, "abc")
    assert sorted(path.name for path in tmp_path.iterdir()) == preserved_names


def test_package_uses_only_import_form_that_digest_follows():
    directories = {
        PACKAGE_DIRECTORY,
        *(kernel_cache._find_source_file(f"densedisp_edge.{name}").parent for name in ("calib", "runtime")),
    }
    paths = [path for directory in directories for path in directory.rglob("*.py")]
    assert len(paths) > 100
    for path in paths:
        for node in ast.parse(path.read_bytes()).body:
            assert not (isinstance(node, ast.ImportFrom) and node.level), path
            assert not (isinstance(node, ast.Import) and "densedisp_edge" in ast.unparse(node)), path
