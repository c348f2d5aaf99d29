"""Replacing the results of an earlier run (--overwrite). They are deleted only after the new results exist."""

import logging
import shutil
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from densedisp_edge.files import TEMPORARY_FILE_PATTERN
from densedisp_edge.output_paths import check_overwrite
from densedisp_edge.runtime.sinks.background import BackgroundSink

STAGING_DIRECTORY, BACKUP_DIRECTORY = "dde-incomplete", "dde-previous"
BACKUP_RETENTION_SECONDS = 10

logger = logging.getLogger(__name__)


def _move_files(paths: Iterable[Path], source_directory: Path, target_directory: Path) -> None:
    for path in paths:
        target = target_directory / path.relative_to(source_directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)


def _delete_files(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _remove_empty_directories(root: Path) -> None:
    for directory in sorted(root.glob("**/"), reverse=True):
        with suppress(OSError):
            directory.rmdir()


class ResultReplacement:
    """The steps of a replacement. This base class does nothing, for a directory with no earlier results."""

    def __init__(self, writer: BackgroundSink) -> None:
        self._writer, self._output_directory = writer, writer.context.output_directory
        self._frame_names = writer.context.stream.source.frame_names

    def list_results(self, directory: Path) -> list[Path]:
        """Return the files in `directory` that this run would replace."""
        return [path for path in self._writer.list_paths(directory, self._frame_names) if path.exists()]

    def list_leftovers(self) -> list[Path]:
        """Return the staged or backed-up files of unfinished runs, which this run deletes."""
        return []

    def start(self) -> None:
        """Prepare the directories. Call this before the writer is entered."""

    def prepare_write(self) -> None:
        """Clear the way for a result. Call this before each result is passed to the writer."""

    def commit(self) -> None:
        """Delete the earlier results. Call this once the run is complete and the writer is closed."""

    def close(self) -> None:
        """Clean up, and report where any uncommitted files are. Call this last, even after an error."""


class StagedReplacement(ResultReplacement):
    """For files: the run writes to a staging directory, and the earlier results stay untouched until `commit`."""

    @property
    def _staging_directory(self) -> Path:
        return self._output_directory / STAGING_DIRECTORY

    def list_leftovers(self) -> list[Path]:
        """Return the results in the staging directory."""
        return self.list_results(self._staging_directory)

    def start(self) -> None:
        """Clear the staging directory, and redirect the sinks to it."""
        _delete_files([*self.list_leftovers(), *self._staging_directory.rglob(TEMPORARY_FILE_PATTERN)])
        self._writer.context.output_directory = self._staging_directory

    def commit(self) -> None:
        """Move the staged files into the output directory, and delete the earlier results that they supersede."""
        staged = self.list_leftovers()
        # The results of named frames that this run did not process stay. Numbered ones would mix with the new sequence.
        obsolete = set(self._writer.list_paths(self._output_directory, None if self._frame_names is None else []))
        obsolete -= {self._output_directory / path.relative_to(self._staging_directory) for path in staged}
        _move_files(staged, self._staging_directory, self._output_directory)
        _delete_files(obsolete if staged else ())
        self._writer.context.output_directory = self._output_directory

    def close(self) -> None:
        """Remove the staging directory, unless it holds the results of an incomplete run."""
        _remove_empty_directories(self._staging_directory)
        if self.list_leftovers():
            logger.info(
                f"The earlier results are unchanged. This run's partial results are in {self._staging_directory}"
            )


class BackupReplacement(ResultReplacement):
    """For live sources: the run writes in place, so that a reader never mistakes earlier results for current ones.

    The earlier results move to a backup directory, which is deleted on `commit` or after BACKUP_RETENTION_SECONDS.
    """

    def __init__(self, writer: BackgroundSink) -> None:
        super().__init__(writer)
        self._backup_root = self._output_directory / BACKUP_DIRECTORY
        self._backup_directory = self._backup_root / f"{datetime.now():%Y%m%d-%H%M%S-%f}"
        self._start_time: float | None = None
        self._deletion_thread: threading.Thread | None = None

    def list_leftovers(self) -> list[Path]:
        """Return the results in all backup directories."""
        return [path for directory in self._backup_root.glob("*/") for path in self.list_results(directory)]

    def prepare_write(self) -> None:
        """Back up the earlier results before the first write, and commit once the retention time has passed."""
        if self._start_time is None:
            _move_files(self.list_results(self._output_directory), self._output_directory, self._backup_directory)
            self._start_time = time.monotonic()
        elif time.monotonic() - self._start_time > BACKUP_RETENTION_SECONDS:
            self.commit()

    def commit(self) -> None:
        """Start deleting the backups, provided that a new result has been saved."""
        if self._writer.saved_count and not self._deletion_thread:
            self._deletion_thread = threading.Thread(target=lambda: _delete_files(self.list_leftovers()))
            self._deletion_thread.start()  # a long recording takes seconds to delete, and matching must continue

    def close(self) -> None:
        """Wait for the deletion. Without a commit, keep the backup, or restore it if no new result was saved."""
        if self._deletion_thread:
            self._deletion_thread.join()
        elif backups := self.list_results(self._backup_directory):
            if self._writer.saved_count:
                logger.info(f"The earlier results are in {self._backup_directory}")
            else:
                _move_files(backups, self._backup_directory, self._output_directory)
        _remove_empty_directories(self._backup_root)


def plan_replacement(writer: BackgroundSink, overwrite: bool, input_paths: Sequence[Path]) -> ResultReplacement:
    """Return the replacement strategy that suits the source and the contents of the output directory.

    Raises:
        InputError: The run would replace a file of the source or of `input_paths`, or any file without `overwrite`.
    """
    source, replacement = writer.context.stream.source, ResultReplacement(writer)
    if earlier_results := replacement.list_results(writer.context.output_directory):
        replacement = (BackupReplacement if source.is_live else StagedReplacement)(writer)
        check_overwrite([*earlier_results, *replacement.list_leftovers()], overwrite, [*source.paths, *input_paths])
    return replacement
