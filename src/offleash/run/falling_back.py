"""Choosing the checkpoint to resume from. A run whose checkpoints are lost never starts over."""

from functools import cache

from offleash.errors import OffleashError
from offleash.records.files import discard_folder
from offleash.records.run import RunFolder, step_name
from offleash.training.checkpoints import SECONDS_BETWEEN_CHECKPOINTS, find_damage
from offleash.training.progress import Progress
from offleash.training.timeline import Timeline


def fall_back_to_whole_checkpoint(run: RunFolder, timeline: Timeline, progress: Progress) -> None:
    """Discard the newest checkpoints that cannot be resumed from, if an earlier one can."""
    damage = cache(lambda step: find_damage(run.checkpoints_folder / step_name(step)))
    faults: list[str] = []
    saved = {step: folder for step, folder in run.checkpoints().items() if step}
    for step in reversed(saved):
        needed = (step, *sorted(origin for origin in timeline.origins_after(step) if 0 < origin < step))
        if fault := next(filter(None, map(damage, needed)), None):
            faults.append(fault)
            continue
        if faults:
            progress.note(f"The run goes on from step {step}, since {faults[0]}.")
        for later in (each for each in saved if each > step):
            discard_folder(saved[later])
        return
    if faults or _has_had_a_checkpoint(run):
        cause = f"{faults[0]}, and no earlier one can serve" if faults else "its checkpoints are gone"
        remedy = "Put them back from a copy, or give another --out."
        if run.model_folder.is_dir():
            remedy = (
                f"To train its model further, start a new run: --model {run.model_folder} with another --out."
            )
        raise OffleashError(f"{run.path} cannot go on without its optimiser's state: {cause}. {remedy}")


def _has_had_a_checkpoint(run: RunFolder) -> bool:
    """Return whether the run got far enough to write a checkpoint.

    A run that was killed before its first checkpoint has little to lose, and takes those steps again.
    """
    if not run.config_file.exists():
        return False
    config = run.config()
    if config.model_step == 0:  # A callback ended it before its first step.
        return False
    if run.model_folder.exists() or config.model_step:
        return True
    # A checkpoint that is due after a step is written before the next step is logged.
    earlier = list(run.metrics())[:-1]
    if len(earlier) >= config.stages[0].steps:
        return True
    if every := config.settings["save_every"]:
        return len(earlier) >= int(every)
    return sum(float(row["step_time"]) for row in earlier) > SECONDS_BETWEEN_CHECKPOINTS
