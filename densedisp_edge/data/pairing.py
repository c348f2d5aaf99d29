"""Pairing of two cameras' files that show the same frame."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import numpy as np

from densedisp_edge.data.file_names import (
    NANOSECONDS_PER_SECOND,
    get_frame_tokens,
    parse_camera_number,
    parse_timestamp_ns,
    parse_view_index,
)
from densedisp_edge.errors import InputError

MAX_SKEW_SECONDS = 0.1
MAX_SKEW_FRACTION = 0.25  # of the frame interval, so that the nearest frame is unambiguous
DEFAULT_INTERVAL_NS = NANOSECONDS_PER_SECOND / 30  # when each camera has only one file
MIN_OFFSET_FRAME_COUNT = 3  # with fewer, any two sets of numbers look like one sequence with an offset
NAMING_HINT = "Give partners the same name, apart from a label such as left or right."

Matches = dict[int, int]  # from an index of the first camera's files to one of the second's
Tokens = list[tuple[str, ...]]


@dataclass(frozen=True)
class Pairing:
    """The result of `pair_files`.

    Attributes:
        pairs: The paired files, in the order of the first camera's.
        excluded: The reason for each file that is in no pair.
        notice: A message for the user if the files were not paired by name.
    """

    pairs: list[tuple[Path, Path]]
    excluded: dict[Path, str] = field(default_factory=dict)
    notice: str | None = None


def check_unique_stems(paths: Sequence[Path]) -> None:
    """Raise InputError if two different `paths` have the same stem."""
    by_stem: dict[str, Path] = {}
    for path in paths:
        if (duplicate := by_stem.setdefault(path.stem, path)) != path:
            raise InputError(
                f"{duplicate} and {path} have the same stem. Remove one, or give each camera's images separately."
            )


def _match_keys(first: Sequence[Hashable], second: Sequence[Hashable]) -> Matches:
    """Match the keys that occur exactly once in each sequence."""
    first_counts, second_counts = Counter(first), Counter(second)
    indices = {key: index for index, key in enumerate(second) if second_counts[key] == 1}
    return {index: indices[key] for index, key in enumerate(first) if key in indices and first_counts[key] == 1}


def _tokenize_names(paths: Sequence[Path]) -> Tokens:
    """A number in a label such as cam2 identifies the camera only if all its files have the same one."""
    is_constant = len({parse_camera_number(path.stem) for path in paths} - {None}) == 1
    return [get_frame_tokens(path, strip_camera_number=is_constant) for path in paths]


def _parse_timestamps(paths: Sequence[Path], known_timestamps: Mapping[Path, int]) -> dict[int, int]:
    """Return nanoseconds by file index, for the files that have a timestamp in `known_timestamps` or their name."""
    timestamps = (known_timestamps[path] if path in known_timestamps else parse_timestamp_ns(path) for path in paths)
    return {index: timestamp for index, timestamp in enumerate(timestamps) if timestamp is not None}


def _is_timestamped(paths: Sequence[Path], timestamps: dict[int, int]) -> bool:
    """Return whether most of `paths` have a timestamp, and all timestamps differ."""
    return len(paths) < 2 * len(timestamps) == 2 * len(set(timestamps.values()))


def sort_by_timestamp(
    pairs: Sequence[tuple[Path, Path]], known_timestamps: Mapping[Path, int]
) -> list[tuple[int, tuple[Path, Path]]]:
    """Return each pair after its earlier capture time in nanoseconds, sorted. The list is empty if a file has none."""
    timestamps = [_parse_timestamps(pair, known_timestamps).values() for pair in pairs]
    return sorted(zip(map(min, timestamps), pairs, strict=True)) if all(len(both) == 2 for both in timestamps) else []


def _match_timestamps(first: dict[int, int], second: dict[int, int], max_skew_seconds: float) -> tuple[Matches, float]:
    """Match mutually nearest timestamps. Return the matches and the skew limit in nanoseconds."""
    origin = min(first.values())
    first_ns, second_ns = (np.array([value - origin for value in camera.values()], float) for camera in (first, second))
    intervals = [np.median(np.diff(np.sort(camera))) for camera in (first_ns, second_ns) if len(camera) > 1]
    limit_ns = min(
        MAX_SKEW_FRACTION * min(intervals, default=DEFAULT_INTERVAL_NS), max_skew_seconds * NANOSECONDS_PER_SECOND
    )

    def find_nearest(queries: np.ndarray, values: np.ndarray) -> np.ndarray:
        order = np.argsort(values)
        return order[np.searchsorted((values[order][1:] + values[order][:-1]) / 2, queries)]

    nearest = find_nearest(first_ns, second_ns)
    is_mutual = find_nearest(second_ns, first_ns)[nearest] == np.arange(len(first))
    [rows] = np.nonzero(is_mutual & (np.abs(second_ns[nearest] - first_ns) <= limit_ns))
    first_indices, second_indices = list(first), list(second)
    return {first_indices[row]: second_indices[nearest[row]] for row in rows}, float(limit_ns)


def _strip_common_tokens(names: Tokens) -> Tokens:
    """Remove the leading and trailing tokens that all `names` have in common, such as a serial number."""
    for _ in range(2):  # each pass reverses the tokens
        prefix_length = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*names, strict=False))))
        names = [name[prefix_length:][::-1] for name in names]
    return names


def _find_counter_offset(first: Tokens, second: Tokens) -> tuple[int, Matches] | None:
    """If the names are frame numbers that differ by one nonzero constant, return it and the matches in order."""
    if len(first) != len(second) or len(first) < MIN_OFFSET_FRAME_COUNT:
        return None
    if not all(len(name) == 1 and name[0].isdecimal() for name in first + second):
        return None
    counters = (sorted((int(name[0]), index) for index, name in enumerate(camera)) for camera in (first, second))
    rows = list(zip(*counters, strict=True))
    offset, *other_offsets = {second_row[0] - first_row[0] for first_row, second_row in rows}
    return (
        None
        if other_offsets or not offset
        else (offset, {first_row[1]: second_row[1] for first_row, second_row in rows})
    )


def _match_files(
    first: Sequence[Path], second: Sequence[Path], known_timestamps: Mapping[Path, int], max_skew_seconds: float
) -> tuple[Matches, str | None]:
    """Return the matches, and a notice unless they are by name."""
    by_stem = _match_keys([path.stem for path in first], [path.stem for path in second])
    if len(by_stem) == len(first) == len(second) and not known_timestamps:
        return by_stem, None
    tokens = _tokenize_names(first), _tokenize_names(second)
    matched_indices = set(by_stem.values())
    by_name = {index: other for index, other in _match_keys(*tokens).items() if other not in matched_indices} | by_stem
    if len(by_name) == len(first) == len(second) and not known_timestamps:
        return by_name, None

    first_ns, second_ns = (_parse_timestamps(camera, known_timestamps) for camera in (first, second))
    if _is_timestamped(first, first_ns) and _is_timestamped(second, second_ns):
        by_time, limit_ns = _match_timestamps(first_ns, second_ns, max_skew_seconds)
        if not _is_majority(by_time, first, second):
            raise InputError(
                f"Only {len(by_time)} of {len(first)} capture times, from {first[0]} on, are within "
                f"{limit_ns / 1e6:.3g} ms of one from {second[0]} on. Synchronize the cameras. Or, if the files are "
                f"simultaneous: {NAMING_HINT}"
            )
        if by_time.items() <= by_name.items():
            return by_time, None
        index = max(by_time, key=lambda index: abs(first_ns[index] - second_ns[by_time[index]]))
        return (
            by_time,
            f"Paired by capture time; the largest skew is between {first[index]} and {second[by_time[index]]}.",
        )

    counters = _strip_common_tokens(tokens[0]), _strip_common_tokens(tokens[1])
    if offset_result := _find_counter_offset(*counters):
        offset, by_order = offset_result
        numbers = [int(name[0]) for name in counters[0]]
        if abs(offset) <= max(numbers) - min(numbers):
            raise InputError(
                f"The frame numbers from {second[0]} on are those from {first[0]} on, offset by {offset:+d}, so "
                f"pairing by name and by order disagree. {NAMING_HINT} Remove the files that have no partner."
            )
        return by_order, f"No names agree, so the files are paired in order: {first[0]} with {second[by_order[0]]}."
    if by_name or min(len(first), len(second)) < 2:
        return by_name, None
    by_counter = _match_keys(*counters)
    examples = (f"Paired by frame number: {first[index]} with {second[other]}." for index, other in by_counter.items())
    return by_counter, next(examples, None)


def _is_majority(matches: Matches, first: Sequence[Path], second: Sequence[Path]) -> bool:
    return bool(matches) and 2 * len(matches) >= min(len(first), len(second))


def pair_files(
    first: Sequence[Path],
    second: Sequence[Path],
    timestamps_ns: Mapping[Path, int] | None = None,
    max_skew_seconds: float = MAX_SKEW_SECONDS,
) -> Pairing:
    """Pair two cameras' files by name, else by capture time, else by frame number. See docs/inputs.md.

    Args:
        first, second: Each camera's files; neither is empty.
        timestamps_ns: Capture times from an index file, which take precedence over the names.
        max_skew_seconds: The largest difference between the capture times of a pair.

    Raises:
        InputError: The names are ambiguous, or fewer than half of the shorter list's files have a partner.
    """
    check_unique_stems(first)
    check_unique_stems(second)
    matches, notice = _match_files(first, second, timestamps_ns or {}, max_skew_seconds)
    unpaired = [
        paths[index]
        for paths, matched_indices in ((first, matches.keys()), (second, matches.values()))
        for index in sorted(set(range(len(paths))).difference(matched_indices))
    ]
    if not _is_majority(matches, first, second):
        raise InputError(f"{unpaired[0]} has no partner ({len(unpaired)} such files). {NAMING_HINT}")
    pairs = [(first[index], second[matches[index]]) for index in sorted(matches)]
    return Pairing(pairs, dict.fromkeys(unpaired, "it has no partner"), notice)


def split_by_camera(paths: Sequence[Path]) -> tuple[list[Path], list[Path]] | None:
    """Return the left and the right camera's files, by the labels in their names or their directories' names.

    Files without a label are in neither list. Returns None unless the labels identify exactly two cameras.
    """
    for parse_label in (parse_view_index, parse_camera_number):
        for names in ((path.stem for path in paths), (path.parent.name for path in paths)):
            cameras: dict[int, list[Path]] = {}
            for path, label in zip(paths, map(parse_label, names), strict=True):
                if label is not None:
                    cameras.setdefault(label, []).append(path)
            if len(cameras) == 2:
                return cameras[min(cameras)], cameras[max(cameras)]
    return None


def describe_exclusions(excluded: Mapping[Path, str]) -> list[str]:
    """Return a warning message for each path in `excluded`, with its reason."""
    return [f"Skipped {path}: {reason}." for path, reason in excluded.items()]
