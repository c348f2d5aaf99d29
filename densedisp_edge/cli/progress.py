"""The progress display of `dde train` and `dde search`."""

import sys
from collections.abc import Sequence

from rich.console import Group
from rich.live import Live
from rich.text import Text

from densedisp_edge.cli.terminal import create_progress_bar
from densedisp_edge.search.candidates import Candidate

LOG_LINE_COUNT = 10
RANKING_LENGTH = 5


class ProgressView:
    """Progress bars that appear at their first update, and only on a terminal. `close` erases them.

    Args:
        trial_count: The length of a search, which adds a bar of trials and a ranking. None is a single training run,
            which prints a line for each tenth of its steps if standard error is not a terminal.
    """

    def __init__(self, trial_count: int | None = None) -> None:
        self._is_search, self._printed_line_count = trial_count is not None, 0
        self._bars = create_progress_bar()
        self._trials_task = self._bars.add_task("Trials", total=trial_count, visible=self._is_search)
        self._training_task = self._bars.add_task("Evaluating", total=None)
        self._ranking = Text()
        # Without `auto_refresh` there is no refresh thread, which would disturb the latency measurements.
        self._live = Live(
            console=self._bars.console,
            auto_refresh=False,
            transient=True,
            get_renderable=lambda: Group(self._ranking, self._bars.get_renderable()),
        )

    def close(self) -> None:
        """Erase the display, if it has appeared."""
        self._live.stop()

    def _redraw(self) -> None:
        if not self._bars.disable:
            self._live.start()
            self._live.refresh()

    def show_ranking(self, candidates: Sequence[Candidate]) -> None:
        """Show the number of finished `candidates`, and the trained ones of lowest energy."""
        ranked = sorted(candidates, key=lambda candidate: candidate.energy)
        lines = [f"  trial {candidate.number}: {candidate.measurement}" for candidate in ranked if candidate.is_trained]
        self._ranking = Text("\n".join(["", "Best so far", *lines[:RANKING_LENGTH]]) if lines else "")
        self._bars.update(self._trials_task, completed=len(candidates))
        self._redraw()

    def show_training(self, step: int, total_steps: int, loss: float, bad_fraction: float) -> None:
        """Show the state of a training run. This is a `ProgressCallback`."""
        status = f"Training: loss {loss:.2f}, {bad_fraction:.1%} bad"
        if step < total_steps:
            self._bars.update(self._training_task, completed=step, total=total_steps, description=status)
        else:
            self._bars.reset(self._training_task, total=1, description="Evaluating")
        self._redraw()
        line_count = step * LOG_LINE_COUNT // total_steps
        if self._bars.disable and not self._is_search and line_count > self._printed_line_count:
            self._printed_line_count = line_count
            print(f"{status} at step {step} of {total_steps}", file=sys.stderr, flush=True)
