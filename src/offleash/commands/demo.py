"""`offleash demo` trains a small model with GRPO and with MaxRL, and shows both beside the untrained model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offleash.commands.train import TrainResult, train
from offleash.reports.demo_page import write_demo_page

_SETTINGS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "task": "sums",
    "steps": 30,
    "lr": 5e-6,  # This is the rate that studies/sums-tuning.toml chose for GRPO.
    "eval_limit": 180,
    "eval_samples": 1,
}
_GRPO: dict[str, Any] = {"kl": 0}


@dataclass(frozen=True, kw_only=True, repr=False)
class DemoResult(TrainResult):
    """The result of MaxRL's run, with GRPO's beside it."""

    baseline: TrainResult
    comparison: Path | None
    """The page that shows both runs. None if the options leave them without exact figures."""

    def summary(self) -> list[tuple[str, object]]:
        return [("comparison", self.comparison), *super().summary()]


def demo(*, out: str | os.PathLike[str] = "runs/demo", quiet: bool = False, **options: Any) -> DemoResult:
    """Teach a small model sums by MaxRL and by GRPO, in a few minutes on a laptop.

    The options are `train`'s, for both runs. MaxRL's run goes into `out`, and GRPO's into a folder beside it whose
    name ends in `-grpo`. The result is MaxRL's, with GRPO's as its `baseline`.

    Example:
        result = offleash.demo(out="runs/demo")
        print(result.comparison)  # The page that shows both runs.
    """

    def run(recipe: str, folder: Path, own: dict[str, Any]) -> TrainResult:
        result = train(recipe, out=folder, quiet=quiet, **{**_SETTINGS, **own, **options, "dry_run": False})
        assert isinstance(result, TrainResult)
        return result

    folder = Path(out).expanduser()
    maxrl = run("maxrl", folder, {})
    grpo = run("grpo", Path(f"{folder.resolve()}-grpo"), _GRPO)
    page = None
    if grpo.audit and grpo.audit.exact and maxrl.audit and maxrl.audit.exact:
        page = folder / "demo.html"
        write_demo_page(page, {"GRPO": grpo.audit, "MaxRL": maxrl.audit}, maxrl.steps)
    return DemoResult(**vars(maxrl), baseline=grpo, comparison=page)
