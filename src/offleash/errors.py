"""The exceptions that end a command before it finishes."""

import signal

ALREADY_REPORTED = "The job's first process has reported this."
"""A note on an error that rank 0 of a torchrun job has already reported, so that it is not printed again."""


class OffleashError(Exception):
    """A mistake that the user can put right. Its message names the file, row or flag, and the remedy.

    The command line prints the message alone, and exits with status 2.

    Example:
        try:
            offleash.grade("missing.jsonl")
        except offleash.OffleashError as error:
            print(error)
    """


class StopTraining(Exception):
    """Raise it in a callback to end a run cleanly, with its last evaluation, its model and its report.

    `train` then returns as usual, and repeating the call goes on from that step.

    Example:
        def stop_when_good(metrics):
            if metrics["reward"] > 0.9:
                raise offleash.StopTraining

        offleash.train("grpo", config="task.toml", out="runs/short", callbacks=[stop_when_good])
    """


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP has arrived, and stops a command as Ctrl-C does."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        super().__init__(number)
        self.number = number
