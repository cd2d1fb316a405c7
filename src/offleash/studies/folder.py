"""Reading and writing a study's output folder."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from offleash.audits.caveats import Caveat
from offleash.errors import OffleashError
from offleash.records import migrations
from offleash.records.config import FORMAT_VERSION, Beginning
from offleash.records.files import write_json
from offleash.records.run import RunFolder
from offleash.settings import EvalSet, as_json, with_later_settings
from offleash.settings.comparing import compare, refuse_mismatches
from offleash.studies.design import Design, Variant
from offleash.studies.measures import Outcome


class StudyFolder:
    """Holds what was fixed before the first run, the calibrated steps, and each run's outcome."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / "study.json"
        if not self._file.exists() and (
            path.is_file() or any(not entry.name.startswith(".") for entry in path.glob("*"))
        ):
            raise OffleashError(f"{path} is not empty, and is not a study. Give --out a new folder.")
        self._record: dict[str, Any] = _read(self._file) if self._file.exists() else {}
        if self._file.exists() and "format_version" not in self._record:
            raise OffleashError(f"No study wrote {self._file}. Give --out a new folder.")
        if self._record.get("format_version", 0) > FORMAT_VERSION:
            raise OffleashError(f"{path} is in a newer format. Upgrade: pip install --upgrade offleash.")
        self._record = migrations.study_record(self._record)

    def adopt(self, design: Design, k: int, variants: Sequence[Variant]) -> None:
        """Check the design against the stored one, and make it the folder's design.

        Arms, sweeps and seeds may be added or left out. Once a run has begun, nothing else may change.
        """
        fixed = {
            "primary": design.primary,
            "budget": design.budget,
            "other_skill": design.other_skill,
            "k": k,
        }
        now = as_json({"fixed": fixed, "variants": {each.name: _described(each) for each in variants}})
        begun = any((self.path / name).exists() for name in ("runs", "outcomes"))
        before = self._record if begun else {"fixed": {}, "variants": {}}
        if skill := before["fixed"].get("other_skill"):
            before["fixed"]["other_skill"] = with_later_settings(EvalSet, skill)
        was = {part: {name: before[part].get(name, each) for name, each in now[part].items()} for part in now}
        remedy = "A study is fixed before its results are seen. Go back to what study.json has, or give another --out."
        refuse_mismatches(self.path, (each for part in now for each in compare(was[part], now[part])), remedy)
        unchanged = self._record.get("fixed") == now["fixed"]
        steps = {
            name: steps
            for name, steps in self._record.get("steps", {}).items()
            if unchanged and now["variants"].get(name) in (None, self._record["variants"].get(name))
        }
        self._record = {
            "format_version": FORMAT_VERSION,
            "fixed": now["fixed"],
            "variants": self._record.get("variants", {}) | now["variants"],
            "steps": steps,
        }

    def save(self) -> None:
        write_json(self._file, self._record)

    @property
    def steps(self) -> dict[str, int]:
        steps: dict[str, int] = self._record["steps"]
        return steps

    def run(self, variant: Variant, seed: int) -> Path:
        return self.path / "runs" / variant.folder_name / f"seed-{seed}"

    def pilot(self, variant: Variant) -> Path:
        return self.path / ".pilots" / variant.folder_name

    def outcome(self, variant: Variant, seed: int) -> Outcome | None:
        file = self._outcome_file(variant, seed)
        if not file.exists():
            return None
        stored = {name: value for name, value in _read(file).items() if name != "origin"}
        stored["caveats"] = [Caveat(**each) for each in stored.get("caveats", ())]
        return Outcome(**stored)

    def save_outcome(self, variant: Variant, seed: int, outcome: Outcome) -> None:
        # The run's folder may be deleted from now on, so its beginning is kept here too.
        begun = self.beginning(variant, seed)
        write_json(self._outcome_file(variant, seed), {**asdict(outcome), "origin": begun and asdict(begun)})

    def beginning(self, variant: Variant, seed: int) -> Beginning | None:
        """Return how a run began, or None if it has not taken a step."""
        file = self._outcome_file(variant, seed)
        stored = _read(file).get("origin") if file.exists() else None
        if not stored and (begun := RunFolder(self.run(variant, seed)).beginning()):
            return begun
        return Beginning(**migrations.beginning_in_outcome(stored)) if file.exists() else None

    def _outcome_file(self, variant: Variant, seed: int) -> Path:
        return self.path / "outcomes" / variant.folder_name / f"seed-{seed}.json"


def _described(variant: Variant) -> dict[str, Any]:
    return variant.options | ({"budget_share": variant.share} if variant.share != 1 else {})


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise OffleashError(f"{file} is damaged. Put it back, or give another --out.") from None
