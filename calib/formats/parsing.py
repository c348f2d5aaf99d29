"""Parsing of calibration files into documents of named fields. The syntax is detected from the content."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from densedisp_edge.calib.formats.binary import parse_binary
from densedisp_edge.calib.formats.fields import Fields
from densedisp_edge.errors import InputError
from densedisp_edge.limits import MAX_CALIBRATION_BYTES, MAX_CALIBRATION_FILES, MAX_CALIBRATION_MARKUP_BYTES

# An INI section, or the start of a Middlebury or KITTI entry. These formats are line-based, and are not valid YAML.
_LINE_FORMAT = re.compile(
    r"^[ \t]*(\[[a-z][\w ]*\][ \t]*$|cam0\s*=|(P_rect_0[0-3]|P[03])\s*:[ \t]*[-+.\d]\S*[ \t]+[-+.\d])", re.I | re.M
)
# A name, and then unindented rows of numbers, as Python's `print` gives them.
_PRINTED_ARRAY = re.compile(r"^\w[\w ()]*[:=][ \t]*\n(\[+ *)?-?\d[-+.\de]* +-?\d", re.M)
_OST_FORMAT = re.compile(r"^[ \t]*camera matrix[ \t]*$", re.I | re.M)
_NUMBERS = re.compile(r"[-+.\deE\s,]+")
_LONG_NUMBER_LIST = re.compile(r"\[([-+.\deE\s,]{2000,})\]")


def _convert_xml(element: ElementTree.Element) -> Any:
    return {child.tag: _convert_xml(child) for child in element} if len(element) else element.text or ""


def _list_lines(text: str) -> list[str]:
    """Return the lines that are not empty, without comments."""
    return [content for line in text.splitlines() if (content := line.partition("#")[0].strip())]


def _parse_lines(text: str) -> dict[str, Any]:
    """Parse lines of `name = value` or `name: value`, optionally grouped in [sections]. Numbers continue a value."""
    root: dict[str, Any] = {}
    section, entry = root, None
    for line in _list_lines(text):
        if entry and _NUMBERS.fullmatch(line.strip("[]")):
            section[entry[1].strip()] += f" {line}"
        elif entry := re.fullmatch(r"(\w[^:=]*)[:=](.*)", line):
            section[entry[1].strip()] = entry[2].strip().strip('"')
        elif heading := re.fullmatch(r"\[(.+)\]", line):
            section = root[heading[1]] = {}
    return root


def _parse_ost(text: str) -> list[dict[str, str]]:
    """Parse ROS's ost.txt, in which lines of numbers follow each name, into one document for each camera."""
    documents: list[dict[str, str]] = [{}]
    name = ""
    for line in _list_lines(text):
        if not line[0].isalpha():
            if name and not line.startswith("["):
                documents[-1][name] += f" {line}"
            continue
        if (name := line.lower()) in documents[-1]:  # the next camera starts, with or without its own image size
            size = {key: value for key, value in documents[-1].items() if key in ("width", "height")}
            documents.append({} if name in size else size)
        documents[-1][name] = ""
    return documents


def _check_markup_size(text: str) -> None:
    if len(text) > MAX_CALIBRATION_MARKUP_BYTES:
        raise InputError(
            f"A calibration file must be at most {MAX_CALIBRATION_MARKUP_BYTES >> 10} kB, apart from rectification "
            f"maps, got {len(text)} characters. Check the path."
        )


def _parse_yaml(text: str) -> list[Any]:
    """Parse YAML, including OpenCV's dialect. Every scalar is a string, and tags are ignored."""
    long_lists: dict[str, str] = {}

    def extract_list(match: re.Match[str]) -> str:
        long_lists[key := str(len(long_lists))] = match[1].replace(",", ", ")
        return f" !long_list {key}"

    class Loader(yaml.BaseLoader):
        """Restores the extracted lists as text. PyYAML would take minutes to parse a rectification map."""

    Loader.add_constructor("!long_list", lambda _, node: long_lists.get(str(node.value), ""))
    _check_markup_size(text := _LONG_NUMBER_LIST.sub(extract_list, text))
    text = re.sub(r"(?m)^%YAML.*", "", text).replace("\t", "    ")  # OpenCV's "%YAML:1.0" is not a valid directive
    text = re.sub(r"(?m)^( *[A-Za-z][\w.]*:)(?=[-\[\d\"!])", r"\1 ", text)  # OpenCV needs no space after a colon
    return list(yaml.load_all(text, Loader))


def _parse_text(text: str, path: Path) -> list[Any]:
    if text.startswith("<"):
        return [_convert_xml(ElementTree.fromstring(text))]
    if text.startswith("{"):
        with suppress(ValueError):  # it may still be a YAML flow mapping
            return [json.loads(text)]
    if len(text) <= MAX_CALIBRATION_MARKUP_BYTES:
        if _OST_FORMAT.search(text):
            return _parse_ost(text)
        if _LINE_FORMAT.search(text) or _PRINTED_ARRAY.search(text):
            return [_parse_lines(text)]
        if _NUMBERS.fullmatch(numbers := " ".join(_list_lines(text))):  # one array from np.savetxt
            return [{path.stem: numbers.replace(",", " ") if "." in numbers else numbers}]
    return _parse_yaml(text)


def _parse_file(path: Path) -> list[Any]:
    try:
        if (variables := parse_binary(path.read_bytes(), path)) is not None:
            return [variables]
        text = path.read_text("utf-8-sig", errors="replace")  # comments may be in any encoding
        if "\0" in text:
            raise InputError("The file is not UTF-8 text. Pass a calibration file that is saved as UTF-8.")
        return _parse_text(text.strip(), path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ElementTree.ParseError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} is malformed ({' '.join(str(error).split())[:200]}). Fix its syntax.") from error


def read_documents(paths: Sequence[Path]) -> list[Fields]:
    """Parse calibration files. Each gives one document, except ost.txt and YAML streams, which may give several.

    Raises:
        InputError: A file is missing, too large, not UTF-8, or syntactically invalid.
    """
    if not 1 <= len(paths) <= MAX_CALIBRATION_FILES:
        raise InputError(f"A calibration must be 1 to {MAX_CALIBRATION_FILES} files, got {len(paths)}.")
    documents = []
    byte_count = 0
    for path in paths:
        if not path.is_file():
            raise InputError(f"{path} is not a file. Check the path.")
        if (byte_count := byte_count + path.stat().st_size) > MAX_CALIBRATION_BYTES:
            raise InputError(
                f"{path}: A calibration must be at most {MAX_CALIBRATION_BYTES >> 20} MB, got {byte_count} bytes. "
                "Check the path."
            )
        mappings = [values for values in _parse_file(path) if isinstance(values, Mapping)]
        documents += [Fields(values, str(path)) for values in mappings or [{}]]
    return documents
