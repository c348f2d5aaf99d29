"""Detection and correction of a rig's faults: python benchmarks/faults.py DATA [--only faults|alarms|cost]

DATA holds the four measuring sets and sequences/euroc. docs/benchmarks.md has the method.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from densedisp_edge import Calibration, Stereo, Stream
from densedisp_edge.calib.health.inspection import inspect_pair
from densedisp_edge.calib.rectification import Rectifier
from densedisp_edge.cli.terminal import print_table
from densedisp_edge.data.datasets import find_pairs
from densedisp_edge.data.images import list_files, read_pair
from densedisp_edge.runtime.result import Result

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from footage import Footage, paste_box, render_layers, rotate_camera, shift_image, sway

MODEL, DATASETS = "fast", ("kitti2015", "kitti2012", "eth3d", "middeval3")
ONSET, FAULT_FRAME_COUNT, GOOD_FRAME_COUNT, TIMED_FRAME_COUNT = 10, 30, 60, 400
WRONG_PX, WRONG_FRACTION, RECOVERED_PX = 2, 0.05, 0.5
KITTI_FOCAL_PX, KITTI_BASELINE_M = 720, 0.54  # the sets come without their calibration files
KNOCK = (0.5, -0.6, 0.6)  # one degree in all
BOX_DISPARITY, BOX_FRACTION, LAYER_DISPARITIES = 60, 0.03, (10, 35, 20, 50)

Render = Callable[[int, int], np.ndarray]  # takes the view and the frame


@dataclass(frozen=True, eq=False)
class Clip:
    """Raw pairs of one rig, which repeat."""

    name: str
    pairs: Sequence[Sequence[np.ndarray]]
    calibration: Calibration

    def render(self, view: int, index: int) -> np.ndarray:
        return self.pairs[index % len(self.pairs)][view]

    def render_sway(self, view: int, index: float) -> np.ndarray:
        return shift_image(self.pairs[0][view], *sway(index))

    def render_translation(self, view: int, index: float) -> np.ndarray:
        return render_layers(self.pairs[0][0], LAYER_DISPARITIES, view + 2 * np.sin(index / 6))

    def render_box(self, view: int, index: int, fraction: float = BOX_FRACTION, speed: int = 6) -> np.ndarray:
        side = round((fraction * self.pairs[0][0].size / 3) ** 0.5)
        x = 300 - side + speed * (index - ONSET)
        return paste_box(self.pairs[0][view], x, side, view * BOX_DISPARITY, self.row_offsets if view else 0)

    @cached_property
    def row_offsets(self) -> np.ndarray:
        """The rig's own row error at each pixel. A real obstacle has it too, as it is seen through the same lenses."""
        rig = self.calibration
        pitch, yaw, roll = inspect_pair(Rectifier(rig, rig.size)(*self.pairs[0]), is_dense=True).fit.rotation
        x, y = rig.tangents(rig.size)
        return rig.focal_px * (pitch * (1 + y * y) - yaw * x * y - roll * x)

    def rotate(self, rotated_view: int, degrees: Sequence[float]) -> Render:
        get_rotated = cache(
            lambda index: rotate_camera(self.pairs[index][rotated_view], self.calibration, rotated_view, degrees)
        )
        return lambda view, index: (
            get_rotated(index % len(self.pairs)) if view == rotated_view else self.render(view, index)
        )


def load_clips(data_directory: Path) -> tuple[dict[str, list[Clip]], list[Clip]]:
    """Return a clip for each pair of each set, and the clips of several pairs."""
    stills: dict[str, list[Clip]] = {}
    for dataset in DATASETS:
        for pair in find_pairs(data_directory / dataset):
            views = read_pair(pair.left, pair.right)
            if dataset.startswith("kitti"):
                views = [view[:370, :1224].copy() for view in views]
                rig = Calibration(
                    size=(1224, 370), focal_px=KITTI_FOCAL_PX, centre_px=(609, 180), baseline=KITTI_BASELINE_M
                )
            else:
                rig = Calibration.load(pair.left.parent / "calib.txt")
            stills.setdefault(dataset, []).append(Clip(str(pair.left), [views], rig))
    euroc = data_directory / "sequences/euroc"
    paths = zip(*(list_files(euroc / f"mav0/cam{index}/data") for index in range(2)), strict=True)
    sequences = [Clip("euroc", [read_pair(*pair) for pair in paths], Calibration.load(euroc))]
    sequences += [
        Clip(name, [clip.pairs[0] for clip in stills[name]], stills[name][0].calibration) for name in DATASETS[:2]
    ]
    return stills, sequences


def forget_references() -> None:
    for path in Path(os.environ["DDE_STATE"]).glob("*/*.json"):
        path.unlink()


def run_stream(footage: Footage, calibration: Calibration, max_disparity: int | None = None) -> Stream:
    return Stream(footage, MODEL, calibration=calibration, max_disparity=max_disparity, backend="cpu", threads=1)


@dataclass(frozen=True)
class Fault:
    """The frames from ONSET on, and those that a good rig would give.

    Attributes:
        alternative: Equally correct frames.
        frozen_views: These repeat their last frame, with its noise.
        restarts: Whether the fault begins between two runs.
        has_reference: If not, the first run is left out.
    """

    render: Render
    render_good: Render
    alternative: Render | None = None
    frozen_views: tuple[int, ...] = ()
    restarts: bool = False
    has_reference: bool = True

    def start_stream(self, calibration: Calibration) -> tuple[Footage, Stream, int]:
        """Return the faulty footage, its stream, and the index of its first faulty frame."""

        def render(view: int, index: int) -> np.ndarray:
            return (self.render if index >= ONSET or self.restarts else self.render_good)(view, index)

        noisy = Footage(render)
        footage = Footage(
            lambda view, index: noisy.render_pair(min(index, ONSET - 1) if view in self.frozen_views else index)[view],
            FAULT_FRAME_COUNT + (onset := 0 if self.restarts else ONSET),
            noise=0,
        )
        forget_references()
        if self.restarts and self.has_reference:
            list(run_stream(Footage(self.render_good, ONSET), calibration))
        return footage, run_stream(footage, calibration), onset


def create_faults(clip: Clip) -> dict[str, Fault]:
    def create_knock(degrees: Sequence[float], **options: bool) -> Fault:
        return Fault(clip.rotate(1, degrees), clip.render, **options)

    def replace_right(create_view: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Render:
        return lambda view, index: (
            create_view(clip.render(0, index), clip.render(1, index)) if view else clip.render(0, index)
        )

    rotated = [clip.rotate(view, KNOCK) for view in range(2)]
    faults = {
        "Yaw of 1 degree": create_knock((0, -1, 0)),
        "Yaw of 0.2 degrees": create_knock((0, -0.2, 0)),
        "Yaw of 30 px": create_knock((0, np.degrees(30 / clip.calibration.focal_px), 0)),
        "Pitch of 0.3 degrees": create_knock((0.3, 0, 0)),
        "Roll of 1 degree": create_knock((0, 0, 1)),
        "Knock of 1 degree": create_knock(KNOCK),
        "Knock of the left camera": Fault(rotated[0], clip.render, lambda view, index: rotated[view](view, index)),
        "Knock between runs": create_knock(KNOCK, restarts=True),
        "Knock with no reference": create_knock(KNOCK, restarts=True, has_reference=False),
        "Rows 4 px apart": Fault(replace_right(lambda _, right: shift_image(right, 0, 4)), clip.render),
        "One camera twice": Fault(replace_right(lambda left, _: left), clip.render, restarts=True),
        "Swapped": Fault(lambda view, index: clip.render(1 - view, index), clip.render, restarts=True),
        "Covered lens": Fault(replace_right(lambda _, right: np.full_like(right, 8)), clip.render),
    }
    if len(clip.pairs) > 1:
        return faults
    return faults | {
        "Both cameras frozen": Fault(clip.render_sway, clip.render_sway, frozen_views=(0, 1)),
        "One frozen, moving obstacle": Fault(clip.render_box, clip.render_box, frozen_views=(0,)),
        "One frame apart": Fault(
            lambda view, index: clip.render_sway(view, index - view), clip.render_sway, restarts=True
        ),
        "One frame apart, sliding": Fault(
            lambda view, index: clip.render_translation(view, index - view), clip.render_translation, restarts=True
        ),
        "Delay of 100 ms": Fault(lambda view, index: clip.render_sway(view, index - 3 * view), clip.render_sway),
    }


def compare(result: Result, expected: Result) -> tuple[float, float]:
    """Return the fraction of pixels that are valid and wrong, and the median disparity error of the valid ones."""
    errors = (result.disparity - expected.disparity)[is_compared := result.valid & expected.valid]
    is_wrong = np.abs(errors) > np.maximum(WRONG_PX, WRONG_FRACTION * expected.disparity[is_compared])
    return np.count_nonzero(is_wrong) / result.valid.size, abs(float(np.median(errors))) if errors.size else np.nan


def measure_fault(fault: Fault, calibration: Calibration) -> tuple[str, list[float]]:
    """Return the first bad state, and the table's figures for one clip."""
    unchecked = Stereo(MODEL, calibration=calibration, backend="cpu", threads=1, check_health=False)
    footage, results, onset = fault.start_stream(calibration)
    state, detected, recovered, wrong, wrong_unchecked, error = "", np.inf, np.inf, [], [], np.nan
    for result in results:
        if (age := (index := result.frame.index) - onset + 1) < 1:
            continue
        candidates = [
            unchecked(*Footage(render).render_pair(index))
            for render in (fault.render_good, fault.alternative)
            if render
        ]
        wrong_fraction, error = min(compare(result, expected) for expected in candidates)
        wrong.append(wrong_fraction)
        if age % 5 == 0:
            wrong_unchecked.append(
                min(compare(unchecked(*footage.render_pair(index)), expected)[0] for expected in candidates)
            )
        if result.health.message or result.health.offset_frames:
            state, detected = (
                state or (result.health.state if result.health.message else "paired again"),
                min(detected, age),
            )
        is_recovered = error <= RECOVERED_PX and result.valid.mean() > candidates[0].valid.mean() / 2
        recovered = min(recovered, age) if is_recovered else np.inf
    return state, [detected, recovered, error, np.mean(wrong), np.mean(wrong_unchecked)]


def print_faults(clips: Sequence[Clip]) -> None:
    outcomes: dict[str, list[tuple[str, list[float]]]] = {}
    for clip in clips:
        for name, fault in create_faults(clip).items():
            outcomes.setdefault(name, []).append(outcome := measure_fault(fault, clip.calibration))
            print(clip.name[-40:], name, outcome[0], np.round(outcome[1], 3), file=sys.stderr)
    rows = []
    for name, results in outcomes.items():
        states, (detected, recovered, errors, wrong, wrong_unchecked) = (
            {state for state, _ in results},
            np.transpose([figures for _, figures in results]),
        )
        is_recovered = np.isfinite(recovered)
        rows.append(
            (
                name,
                ", ".join(sorted(states - {""})),
                f"{detected.max():g}",
                f"{recovered[is_recovered].max():g} ({is_recovered.sum()} of {len(results)})"
                if is_recovered.any()
                else "",
                f"{np.nanmax(errors):.2f}" if np.isfinite(errors).any() else "",
                f"{wrong.mean():.1%}",
                f"{wrong_unchecked.mean():.1%}",
            )
        )
    print_table(("Fault", "State", "Detected", "Recovered", "Error, px", "Wrong", "Unchecked"), rows, text_columns=2)


def print_false_alarms(stills: Sequence[Clip], sequences: Sequence[Clip]) -> None:
    def count_alarms(clips: Sequence[Clip], create_footage: Callable[[Clip], Footage]) -> tuple[str, str]:
        frame_count = alarm_count = 0
        for clip in clips:
            forget_references()
            footage = replace(create_footage(clip), frame_count=GOOD_FRAME_COUNT)
            healths = [result.health for result in run_stream(footage, clip.calibration, 8)]  # the range is irrelevant
            alarms = sum(
                bool(health.message or health.offset_frames or any(health.correction_deg)) for health in healths
            )
            frame_count, alarm_count = (
                frame_count + GOOD_FRAME_COUNT,
                alarm_count + alarms + GOOD_FRAME_COUNT - len(healths),
            )
            if alarms:
                print(clip.name, alarms, {health.state for health in healths}, file=sys.stderr)
        return str(frame_count), str(alarm_count)

    states = [
        Stereo(MODEL, calibration=clip.calibration, backend="cpu")(*pair).health.state
        for clip in (*stills, sequences[0])
        for pair in clip.pairs
    ]
    rows = [
        ("Each pair in Stereo", str(len(states)), str(sum(state != "good" for state in states))),
        ("Static", *count_alarms(stills, lambda clip: Footage(clip.render))),
        ("Static, identical frames", *count_alarms(stills[::6], lambda clip: Footage(clip.render, noise=0))),
        ("Swaying", *count_alarms(stills[::2], lambda clip: Footage(clip.render_sway))),
        ("Sliding", *count_alarms(stills[1::4], lambda clip: Footage(clip.render_translation))),
        ("Small obstacle passing", *count_alarms(stills[1::4], lambda clip: Footage(clip.render_box, noise=0))),
        (
            "Large obstacle passing",
            *count_alarms(stills[3::4], lambda clip: Footage(partial(clip.render_box, fraction=0.3, speed=20))),
        ),
        ("EuRoC, and each KITTI set in a row", *count_alarms(sequences, lambda clip: Footage(clip.render, noise=0))),
    ]
    print_table(("Good footage", "Frames", "False alarms"), rows)


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - start_time)


def print_cost(clip: Clip) -> None:
    """Time a swaying 640x480 rig with and without checks, in alternating frames."""
    rig = Calibration(size=(640, 480), focal_px=clip.calibration.focal_px, centre_px=(320, 240), baseline=0.1)
    clip = Clip(clip.name, [[view[:480, :640].copy() for view in clip.pairs[0]]], rig)
    pairs = [Footage(clip.render_sway).render_pair(index) for index in range(TIMED_FRAME_COUNT)]
    knocked = [[left, rotate_camera(right, rig, 1, KNOCK)] for left, right in pairs[:FAULT_FRAME_COUNT]]
    good_footage = Footage(lambda view, index: pairs[index][view], len(pairs), noise=0)
    knock_footage = Footage(lambda view, index: (knocked if index > ONSET else pairs)[index][view], len(knocked), 0)
    rows = []
    for model in ("fast", "balanced"):
        create_stream = partial(Stream, model=model, calibration=rig, backend="cpu")
        stereos = [Stereo(model, calibration=rig, backend="cpu", check_health=flag) for flag in (False, True)]
        with create_stream(good_footage) as stream:
            times = [[*(time_call(stereo, *pair) for stereo in stereos), time_call(next, stream)] for pair in pairs]
        base, *others = np.mean(times[1:], 0)
        peaks = []
        for _ in range(5):
            with create_stream(knock_footage) as stream:
                durations = [time_call(next, stream) for _ in knocked][1:]
            peaks.append(max(durations) / statistics.median(durations))
        overheads = (f"{mean / base - 1:+.1%}" for mean in others)
        rows.append((model, f"{base:.1f} ms", *overheads, f"{statistics.median(peaks):.2f}x"))
    print_table(("Model", "Unchecked frame", "Stereo", "Stream", "Slowest frame of a correction"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=("faults", "alarms", "cost"))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    stills_by_dataset, sequence_clips = load_clips(options.data)
    with tempfile.TemporaryDirectory() as os.environ["DDE_STATE"]:
        if options.only in (None, "faults"):
            print_faults([*(clips[-1] for clips in stills_by_dataset.values()), *sequence_clips])
        if options.only in (None, "alarms"):
            print_false_alarms([clip for clips in stills_by_dataset.values() for clip in clips], sequence_clips)
        if options.only in (None, "cost"):
            print_cost(stills_by_dataset["eth3d"][0])
