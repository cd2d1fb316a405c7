"""Raising a run's alarms and keeping its report fresh while it trains."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from offleash.audits.alarms import Alarms
from offleash.commands.report import write_report
from offleash.errors import OffleashError
from offleash.records.run import RunFolder
from offleash.reports.progress import TerminalProgress

SECONDS_BETWEEN_REPORTS = 30.0
_SHARE_OF_THE_TIME = 0.02
"""The report reads the whole log, so it is written less often as that grows."""


class Watcher:
    """Its two methods are the loop's first callbacks."""

    def __init__(self, run: RunFolder, progress: TerminalProgress) -> None:
        self._run, self._progress, self._alarms = run, progress, Alarms(run)
        self._report_due = time.monotonic() + SECONDS_BETWEEN_REPORTS

    def after_step(self, metrics: Mapping[str, Any]) -> None:
        self._show(self._alarms.after_step(metrics))

    def after_evaluation(self, figures: Mapping[str, Any]) -> None:
        self._show(self._alarms.after_evaluation(figures["step"]))

    def _show(self, alarms: list[str]) -> None:
        for alarm in alarms:
            self._progress.alarm(alarm)
        if (started := time.monotonic()) >= self._report_due:
            with suppress(OffleashError):  # A page is no reason to stop. The last one says what is wrong.
                write_report(self._run, self._run.report_file, live=True)
                self._progress.note(f"The report follows the run: {self._run.report_file}")
            spent = time.monotonic() - started
            self._report_due = started + max(SECONDS_BETWEEN_REPORTS, spent / _SHARE_OF_THE_TIME)
