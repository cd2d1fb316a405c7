"""Copying the metrics, and now and then a table of samples, to TensorBoard and Weights & Biases."""

import html
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from offleash.errors import OffleashError
from offleash.records.problem import prompt_text
from offleash.records.rollout import Rollout
from offleash.records.run import RunFolder

_SAMPLES = "completions"
_COLUMNS = ("step", "prompt", "completion", "reward", "correct")
_MOST_SAMPLES = 32
_Table = Sequence[Sequence[Any]]


class Tracker:
    def __init__(self, services: Sequence["_Service"]) -> None:
        self._services = services

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        figures = {name: value for name, value in values.items() if _is_figure(name, value)}
        for service in self._services:
            service.log(step, figures)

    def log_samples(self, step: int, rollouts: Sequence[Rollout]) -> None:
        rows = [
            (step, prompt_text(each.problem.prompt), each.text, each.reward, each.correct)
            for each in rollouts[:_MOST_SAMPLES]
        ]
        for service in self._services:
            service.log_table(step, rows)


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise OffleashError(f"--log-to {name} needs a package: pip install 'offleash[{name}]'.")


@contextmanager
def tracking(names: Sequence[str], run: RunFolder, resumed_step: int) -> Iterator[Tracker]:
    with ExitStack() as stack:
        services = (_SERVICES[name](run, resumed_step) for name in dict.fromkeys(names))
        yield Tracker([stack.enter_context(closing(service)) for service in services])


def _is_figure(name: str, value: Any) -> bool:
    return name != "step" and value is not None and not isinstance(value, str)


class _TensorBoard:
    def __init__(self, run: RunFolder, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run.path / "tensorboard"), purge_step=resumed_step + 1)

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_table(self, step: int, rows: _Table) -> None:
        # TensorBoard reads text as Markdown, but leaves a block of HTML alone.
        cells = ("".join(f"<td>{html.escape(str(value))}</td>" for value in row) for row in (_COLUMNS, *rows))
        table = "".join(f"<tr>{row}</tr>" for row in cells).replace("\n", "<br>")
        self._writer.add_text(_SAMPLES, f"<table>{table}</table>", step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, run: RunFolder, resumed_step: int) -> None:
        import wandb

        config = run.config()
        try:
            self._session = wandb.init(
                dir=run.path, name=run.path.name, id=config.id, resume="allow", config=config.settings
            )
        except wandb.Error as error:
            raise OffleashError(
                f"Weights & Biases did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        # W&B's own step counter cannot go backwards, but a run does when it resumes from a checkpoint.
        self._session.define_metric("*", step_metric="step")

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        self._session.log({**figures, "step": step})

    def log_table(self, step: int, rows: _Table) -> None:
        import wandb

        table = wandb.Table(columns=list(_COLUMNS), data=[list(row) for row in rows])
        self._session.log({_SAMPLES: table, "step": step})

    def close(self) -> None:
        self._session.finish()


_Service = _TensorBoard | _WeightsAndBiases
_SERVICES: dict[str, type[_Service]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}
