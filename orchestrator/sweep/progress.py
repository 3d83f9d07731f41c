"""Shows how a sweep is going, on stderr: a live table on a terminal, otherwise a line per trial."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from analysis.io.text import counted, printable_lines
from analysis.sweep.labels import cells, describe, key_names, last_line
from analysis.sweep.stored import Trial
from analysis.wording import number
from orchestrator.sweep.placement import TrialResources
from orchestrator.sweep.state import ENDED, SweepState

_SECONDS_BETWEEN_FRAMES = 0.5
_SECONDS_BETWEEN_LINES = 60.0
_STYLES = {"running": "cyan", "finished": "", "stopped": "dim", "failed": "red"}


class SweepProgress:
    """Shows validation losses only: a glance at test ones could steer the search."""

    def __init__(self, state: SweepState, quiet: bool) -> None:
        self._state, self._keys = state, state.space.keys
        self._console = Console(stderr=True, highlight=False, quiet=quiet)
        self._live: Live | None = None
        self._shown_at = time.monotonic()
        self._announced: tuple[TrialResources, int] | None = None
        self.running: dict[Trial, float] = {}
        """The fraction of its steps that each running trial has done."""

    @contextmanager
    def showing(self) -> Iterator[None]:
        console = self._console
        if not (console.is_terminal or console.is_jupyter) or console.is_dumb_terminal:
            yield
            return
        with Live(self._frame(), console=console, auto_refresh=False, transient=True) as self._live:
            yield

    def note(self, text: str) -> None:
        self._console.print(Text(printable_lines(text)), soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(
            Text.assemble(("Warning: ", "yellow"), printable_lines(text)), soft_wrap=True
        )

    def announce(self, resources: TrialResources, slots: int) -> None:
        if self._announced != (resources, slots):
            self._announced = resources, slots
            self.note(f"Running up to {counted(slots, 'trial')} at once, each on {resources}.")

    def packed(self, trials: list[Trial]) -> None:
        if self._live is None and len(trials) > 1:
            self.note(
                f"{trials[0].name} and {counted(len(trials) - 1, 'other')} train as one stack."
            )

    def ended(self, trial: Trial) -> None:
        name = f"{trial.name} {describe(trial.settings, self._keys)}"
        if trial.status == "failed":
            self.warn(f"{name} failed: {last_line(trial.error)}")
        elif self._live is None:
            how = f"stopped at epoch {trial.epochs}" if trial.status == "stopped" else "finished"
            self.note(f"{name} {how}: validation {number(trial.loss)}  [{self._summary()}]")
            self._shown_at = time.monotonic()

    def refresh(self) -> None:
        waited = time.monotonic() - self._shown_at
        if self._live is not None and waited > _SECONDS_BETWEEN_FRAMES:
            self._live.update(self._frame(), refresh=True)
        elif self._live is None and waited > _SECONDS_BETWEEN_LINES:
            running = [f"{t.name} {fraction:.0%}" for t, fraction in self.running.items()]
            self.note(f"Running: {', '.join(running[:8])}  [{self._summary()}]")
        else:
            return
        self._shown_at = time.monotonic()

    def _summary(self) -> str:
        state, sweep = self._state, self._state.space.sweep
        counts = Counter(trial.status for trial in state)
        if sweep.asha:
            dropped = [t[1:] for t in state.trials if t[0].status in ("stopped", "failed")]
            counts["waiting"] -= sum(t.status == "waiting" for rest in dropped for t in rest)
        if sweep.strategy == "optuna":
            unsuggested = sweep.sample_count - len(state.points) + len(state.added_controls)
            counts["waiting"] += max(0, unsuggested) * sweep.seeds
        parts = [
            f"{counts[name]} {name}" for name in (*ENDED, "running", "waiting") if counts[name]
        ]
        minutes, seconds = divmod(int(state.seconds), 60)
        return f"{', '.join(parts)}; {minutes}:{seconds:02d}"

    def _frame(self) -> Group:
        """What runs, and then the best of what has ended, as far as the screen holds."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        names = key_names(self._keys)
        for position, heading in enumerate(["trial", "status", *names, "epoch", "validation"]):
            table.add_column(
                Text(heading), justify="left" if position < 2 else "right", no_wrap=True
            )
        trials = sorted((t for t in self._state if t.status != "waiting"), key=_rank)
        for trial in trials[: max(4, min(20, self._console.height - 6))]:
            status = f"running {self.running[trial]:.0%}" if trial in self.running else trial.status
            row = [trial.name, status, *cells(trial.settings, self._keys), str(trial.epochs or 0)]
            table.add_row(*map(Text, [*row, number(trial.loss)]), style=_STYLES[trial.status])
        return Group(table, Text(self._summary(), style="bold"))


def _rank(trial: Trial) -> tuple[int, float]:
    loss = 0 if trial.status == "running" else trial.loss or 0
    return list(_STYLES).index(trial.status), loss
