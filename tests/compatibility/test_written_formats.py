"""Files that are written today have the same keys, tensor names and operator types as those of release 0.5.0."""

import json
import shutil
from pathlib import Path

import pytest

from compatibility import stored_outputs
from compatibility.stored_outputs import OUTPUT_PATTERNS, RELEASED, describe_outputs

SAMPLES = RELEASED / "0.5.0"
EXPECTED_NAMES = json.loads((SAMPLES / "names.json").read_bytes())
NEW_ORIGIN_KEYS = {"yaw_reference_deg", "yaw_reference_deviation_deg"}  # 0.5.0 reads any text in a rig's `origin`


@pytest.mark.parametrize("writer", OUTPUT_PATTERNS, ids=lambda writer: writer.__name__)
def test_stored_names_are_unchanged(workspace, device_kind, writer):
    if writer is stored_outputs.write_exports:
        shutil.copytree(SAMPLES / "multiscale", "multiscale")
    writer()
    actual, expected = describe_outputs(writer), EXPECTED_NAMES[writer.__name__]
    assert actual.keys() == expected.keys()
    for path, names in expected.items():
        assert set(actual[path]) - NEW_ORIGIN_KEYS == set(names), path


def test_evaluation_json_is_unchanged(workspace):
    stored_outputs.run_dde("eval --data pairs --model fast --max-disparity 32 --baseline sgbm --json evaluation.json")
    [actual], [expected] = (json.loads((path / "evaluation.json").read_bytes())["sets"] for path in (Path(), SAMPLES))
    assert (actual["name"], actual["bad_if"]) == (expected["name"], expected["bad_if"])
    assert actual["mean"]["sgbm"] == pytest.approx(expected["mean"]["sgbm"], rel=0.01)
