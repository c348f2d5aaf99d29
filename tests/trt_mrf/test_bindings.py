"""The ctypes declarations against include/dde_mrf.h, and the kernels' constants against Python's."""

import ctypes
import re

import pytest

from densedisp_edge.errors import SetupError
from densedisp_edge.graph import layers
from densedisp_edge.mrf import constants
from densedisp_edge.runtime import result
from densedisp_edge.trt_mrf import bindings, build

HEADER = re.sub(r"/\*.*?\*/", "", (build.INCLUDE_DIRECTORY / "dde_mrf.h").read_text(), flags=re.DOTALL)
SCALAR_TYPES = {"int": ctypes.c_int, "int64_t": ctypes.c_int64, "size_t": ctypes.c_size_t, "float": ctypes.c_float}


def parse_declaration(declaration):
    """Convert a C declaration such as "const float *a, b" to a list of (name, ctypes type)."""
    type_name, declarators = re.fullmatch(r"\s*(?:const )?(\w+)(.*)", declaration, re.DOTALL).groups()
    pointer_type = ctypes.c_char_p if type_name == "char" else ctypes.c_void_p
    value_type = getattr(bindings, type_name[3:]) if type_name.startswith("Dde") else SCALAR_TYPES.get(type_name)
    return [(text.strip("* \n"), pointer_type if "*" in text else value_type) for text in declarators.split(",")]


def test_signatures_match_header():
    expected = {}
    for declaration, parameters in re.findall(r"^(.*\bdde_\w+)\(([^)]*)\);", HEADER, re.MULTILINE):
        [(name, result_type)] = parse_declaration(declaration)
        argument_types = [parse_declaration(text)[0][1] for text in parameters.split(",") if text != "void"]
        expected[name.removeprefix("dde_")] = result_type, argument_types
    assert len(expected) == HEADER.count("dde_")
    assert expected == bindings.SIGNATURES


def test_structures_match_header():
    expected = {
        name: [field for declaration in body.split(";")[:-1] for field in parse_declaration(declaration)]
        for body, name in re.findall(r"typedef struct \{([^}]*)\} Dde(\w+);", HEADER)
    }
    actual = {name: list(value._fields_) for name, value in vars(bindings).items() if hasattr(value, "_fields_")}
    assert len(expected) == HEADER.count("typedef")
    assert actual == expected


def test_enumerators_match_header():
    enumerators = {}
    for body in re.findall(r"enum \{([^}]*)\}", HEADER):
        for index, (name, value) in enumerate(re.findall(r"DDE_(\w+)(?: = (\d+))?", body)):
            enumerators[name] = int(value or index)
    actual = {name: value for name, value in vars(bindings).items() if name.isupper() and isinstance(value, int)}
    actual |= {"LINEAR": layers.NO_ACTIVATION, "RELU": layers.RELU, "SIGMOID": layers.SIGMOID}
    actual["CUE_COUNT"] = len(constants.CUES)
    assert actual == {name: enumerators[name] for name in actual}


def test_kernel_constants_match_python():
    source = (build.SOURCE_DIRECTORY / "kernels/constants.cuh").read_text()
    actual = {name: float(value) for name, value in re.findall(r"constexpr \w+ (\w+) = ([\d.]+);", source)}
    assert len(actual) == source.count("constexpr") > 20
    assert actual == {name: (vars(constants) | vars(result))[name] for name in actual}


@pytest.mark.parametrize("path", ["missing.so", "libm.so.6"], ids=["missing", "other library"])
def test_load_library_rejects_unusable_file(path):
    with pytest.raises(SetupError, match=r"Cannot load the GPU kernels .*dde plugin build"):
        bindings.load_library(path)
