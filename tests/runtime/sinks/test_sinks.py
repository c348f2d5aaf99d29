"""The table of sinks, the writer thread, and the pipeline that connects them to a stream."""

import threading

import pytest

from densedisp_edge import Calibration, DdeError, Stream
from densedisp_edge.runtime.pipeline import Pipeline, create_sink
from densedisp_edge.runtime.sinks import frame_files, replacement
from densedisp_edge.runtime.sinks.background import LIVE_QUEUE_CAPACITY, BackgroundSink
from densedisp_edge.runtime.sinks.base import SinkContext
from densedisp_edge.runtime.sinks.registry import SAVE_KINDS, resolve_save_kinds
from servers import wait_until
from streams import SyntheticSource

CALIBRATION = Calibration(size=(160, 120), focal_px=150, centre_px=(80, 60), baseline=0.1)


def create_context(output_directory, *arguments, **options):
    source = SyntheticSource(*arguments, **options)
    stream = Stream(source, "fast", calibration=CALIBRATION, max_disparity=64, backend="cpu")
    return SinkContext(stream, output_directory)


def list_written_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", SAVE_KINDS)
def test_sink_lists_exactly_the_files_it_writes(tmp_path, kind):
    context = create_context(tmp_path)
    with Pipeline(context, [kind]) as pipeline:
        assert not list_written_files(tmp_path)
        summary = pipeline.run()
    assert list_written_files(tmp_path) == sorted(create_sink(kind, context).list_paths(tmp_path, None)) != []
    assert (summary.output_directory, summary.unsaved_count, context.stream.status.frames) == (tmp_path, 0, 3)
    assert 0.25 < summary.valid_fraction < 1
    with pytest.raises(DdeError, match="--overwrite"):
        Pipeline(create_context(tmp_path), [kind])


@pytest.mark.parametrize(
    ("kinds", "is_live", "has_calibration", "expected"),
    [
        (None, False, False, ["picture", "disparity"]),
        (None, False, True, ["picture", "disparity", "depth"]),
        (None, True, True, []),
        (["raw", "video", "raw"], True, False, ["raw", "video"]),
    ],
)
def test_save_kinds_are_resolved(kinds, is_live, has_calibration, expected):
    assert resolve_save_kinds(kinds, is_live=is_live, has_calibration=has_calibration) == expected


@pytest.mark.parametrize(("kind", "message"), [("view", "unknown kind 'view'"), ("points", "needs a calibration")])
def test_unavailable_save_kind_is_rejected(kind, message):
    with pytest.raises(DdeError, match=message):
        resolve_save_kinds([kind], is_live=False, has_calibration=False)


def test_blocked_disk_drops_live_results_without_blocking(tmp_path, monkeypatch):
    context, disk_event = create_context(tmp_path, 1, is_live=True), threading.Event()
    [result] = context.stream
    monkeypatch.setattr(frame_files, "write_disparity", lambda *_: disk_event.wait())
    with BackgroundSink(context, [create_sink("disparity", context)]) as writer:
        for _ in range(50):
            writer.write(result)
        disk_event.set()
    assert writer.queue.dropped_count >= 49 - LIVE_QUEUE_CAPACITY
    assert writer.queue.dropped_count + writer.saved_count == 50


def test_stopped_pipeline_keeps_earlier_results(tmp_path):
    (earlier_path := tmp_path / "000000-confidence.png").write_bytes(b"earlier")
    with Pipeline(create_context(tmp_path, 20), ["confidence"], overwrite=True) as pipeline:
        summary = pipeline.run(on_frame=pipeline.stop)
    assert earlier_path.read_bytes() == b"earlier"
    assert summary.output_directory == tmp_path / "dde-incomplete"
    assert (summary.output_directory / earlier_path.name).exists()


def test_live_overwrite_deletes_backup_during_long_run(tmp_path, monkeypatch):
    (tmp_path / "000000-confidence.png").write_text("earlier")
    context = create_context(tmp_path, 1, is_live=True)
    [result] = context.stream
    monkeypatch.setattr(replacement, "BACKUP_RETENTION_SECONDS", 0)
    with BackgroundSink(context, [create_sink("confidence", context)]) as writer:
        strategy = replacement.plan_replacement(writer, overwrite=True, input_paths=[])
        for _ in range(2):  # the second call must not delete the backup, as nothing is saved yet
            strategy.prepare_write()
        [backup] = strategy.list_leftovers()
        writer.write(result)
        wait_until(lambda: strategy.prepare_write() or not backup.exists())
    strategy.close()
    assert [path.name for path in tmp_path.iterdir()] == ["000000-confidence.png"]
