"""Progress goes to standard error: a line for each step, and a bar for what is going on now."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from offleash.records.problem import question_in
from offleash.records.rollout import Rollout
from offleash.records.tally import Tally, dropped_counts
from offleash.reports.terminal import ProgressColumn, console, figure, text

_LONGEST_SILENCE = 15
_SHOWN_OF_EACH_END = 100


def reward_lines(formulas: Mapping[str, str]) -> list[str]:
    """Return a line for each distinct formula, which names its stages where there are several."""
    distinct = dict.fromkeys(formulas.values())
    lines = []
    for formula in distinct:
        stages = ", ".join(stage for stage, each in formulas.items() if each == formula)
        lines.append(f"Reward in {stages}: {formula}" if len(distinct) > 1 else f"Reward: {formula}")
    return lines


def _each_reward(metrics: Mapping[str, Any]) -> str:
    means = [
        f"{name.removeprefix('rewards/').removesuffix('/mean')} {figure(value, '.2f')}"
        for name, value in metrics.items()
        if name.startswith("rewards/") and name.endswith("/mean")
    ]
    return f" ({', '.join(means)})" if len(means) > 1 else ""


def _one_line(written: str) -> str:
    """Return the start and the end of a text, where a question and an answer are, with its line ends marked."""
    ends = (
        written
        if len(written) <= 2 * _SHOWN_OF_EACH_END
        else f"{written[:_SHOWN_OF_EACH_END]} … {written[-_SHOWN_OF_EACH_END:]}"
    )
    return ends.replace("\n", "\\n")


class TerminalProgress:
    def __init__(
        self, quiet: bool = False, columns: Sequence[ProgressColumn] = (), deadline: float | None = None
    ) -> None:
        self._deadline = deadline or math.inf
        self._columns = [ProgressColumn("hacks", "measures/hack_rate", "4.0%"), *columns]
        self._console = console(stderr=True, quiet=quiet)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[count]}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=quiet or not (self._console.is_terminal or self._console.is_jupyter),
        )
        self._task = self._bar.add_task("starting", total=None, count="")
        self._printed_at = time.monotonic()
        self._noted: set[str] = set()
        self._step_times: deque[float] = deque(maxlen=10)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            with self._unless_gone():
                self._bar.stop()

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._print(text, "yellow")

    def alarm(self, text: str) -> None:
        self._print(text, "bold red")

    def say(self, line: str) -> None:
        self._print(line)

    def working(self, activity: str, done: int, total: int) -> None:
        count = f"{done:,}/{total:,}" if total else ""
        # One more than the total, since rich stops its spinner for good when a task is complete.
        self._bar.update(
            self._task, description=text(activity).plain, completed=done, total=total + 1, count=count
        )
        # A log file has no bar, so a long silence would look like a hang.
        if self._bar.disable and time.monotonic() - self._printed_at > _LONGEST_SILENCE:
            self._print(f"{activity} {count}".rstrip())

    def stepped(self, metrics: Mapping[str, Any], steps: int, staged: bool) -> None:
        self._step_times.append(metrics["step_time"])
        of_steps = statistics.fmean(self._step_times) * (steps - metrics["step"])
        left = timedelta(seconds=round(max(0, min(of_steps, self._deadline - time.monotonic()))))
        parts = [f"step {metrics['step']:>{len(str(steps))}}/{steps}"]
        if staged:
            parts.append(f"{metrics['stage']:13}")
        if "reward" in metrics:
            parts += [
                f"reward {figure(metrics['reward'], '6.3f')}{_each_reward(metrics)}",
                f"accuracy {figure(metrics['accuracy'], '4.0%')}",
                f"useful groups {1 - metrics['frac_reward_zero_std']:4.0%}",
                f"entropy {figure(metrics['entropy'], '4.2f')}",
            ]
        else:
            parts.append(f"loss {figure(metrics['loss'], '.3f')}")
        for column in self._columns:
            if column.metric in metrics:
                parts.append(f"{column.label} {figure(metrics[column.metric], column.format)}")
        parts += [
            f"grad {figure(metrics['grad_norm'], '5.2f')}",
            f"length {figure(metrics['completions/mean_length'], '3.0f')}",
            f"{metrics['tokens_per_second']:3,.0f} tokens/s",
            f"{left} left",
        ]
        self._print("  ".join(parts))
        if "pool/size" in metrics:
            reasons = ", ".join(f"{count:,} {name}" for name, count in dropped_counts(metrics).items())
            kept, size = metrics["pool/kept"], metrics["pool/size"]
            self._print(f"Kept {kept:,} of {size:,} rollouts. Dropped: {reasons}.", "cyan")

    def sampled(self, best: Rollout, worst: Rollout) -> None:
        self._print(f"  prompt        {_one_line(question_in(best.problem.messages))}", "dim")
        for label, rollout in (("best", best), ("worst", worst))[: 1 + (best is not worst)]:
            self._print(f"  {label:5} {figure(rollout.reward, '>6.2f')}  {_one_line(rollout.text)}", "dim")

    def evaluated(self, name: str, step: int, tally: Tally) -> None:
        self._print(f"{name} at step {step}: {tally.headline}", "cyan")

    def _print(self, line: str, style: str = "") -> None:
        self._printed_at = time.monotonic()
        with self._unless_gone():
            self._console.print(text(line, style), soft_wrap=True)

    @contextmanager
    def _unless_gone(self) -> Iterator[None]:
        """A terminal or pipe that has closed must not keep a run from saving."""
        try:
            yield
        except (OSError, SystemExit):  # rich exits on a broken pipe.
            self._console.quiet = True
