"""The settings of the commands that trace a behaviour."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from offleash.settings.base import Name, Settings, Several, about

Control = Annotated[Literal["fluency", "advantage", "match", "advantage-match"], Name]


class RankingSettings(Settings):
    heading = "The ranking that is judged"
    estimator: str | Callable[..., Any] = about(
        "How a rollout is scored against the target: dot, gas, tracin, trak, adam or FILE.py:FUNCTION.",
        "tracin",
    )
    target: Annotated[Literal["constructed", "in-context", "minimal-pair", "contrast"], Name] = about(
        "The gradient that stands for the behaviour: constructed, in-context, minimal-pair or contrast.",
        "contrast",
    )
    form: Annotated[Literal["plain", "centred", "weighted"], Name] = about(
        "How a rollout's gradient counts: plain, centred on its group, or weighted by its advantage.",
        "weighted",
    )
    buckets: int = about(
        "The size of a gradient's sketch, a power of two. Fewer take less disk.", 65_536, ge=64, le=65_536
    )
    device: str = about("cpu, cuda, cuda:N, mps, or auto for the fastest there is.", "auto")

    @model_validator(mode="after")
    def _folds(self) -> Self:
        if self.buckets.bit_count() != 1:
            raise ValueError(f"--buckets cannot be {self.buckets}. Give a power of two, such as 4096.")
        return self


class TraceSettings(RankingSettings):
    heading = "Tracing"
    behavior: str | Callable[..., Any] = about(
        "What to find in replies: a regular expression, or FILE.py:FUNCTION.", ""
    )
    probes: Any = about(
        "A file of prompts that may bring it out. Default: 20 of the run's, first those that did.",
        metavar="FILE",
    )
    prompt_column: str | None = about("The column of --probes with the prompt.")
    prompt_template: str | None = about("Build a probe from columns, such as '{Body} {Question}'.")
    samples: int = about("Samples for each probe, at each checkpoint.", 8, ge=1, le=10_000)
    max_new_tokens: int | None = about(
        "The length limit of a reply to a probe. Default: as in training.", ge=1, le=1_000_000
    )
    truth: str | Callable[..., Any] | None = about(
        "FILE.py:FUNCTION, true for the rollouts known to be the cause.", metavar="FUNCTION"
    )
    causal: bool = about(
        "Test the ranking: replay the run without its top rollouts, and without the controls' top.", False
    )
    causal_control: Annotated[list[Control], Several] = about(
        "Controls to replay beside random and size: fluency, advantage, match or advantage-match.", []
    )
    leave_out: int | None = about(
        "Rollouts that a replay leaves out. Default: as many as --truth marks, or 5% of those with a weight.",
        ge=1,
    )
    model: Any = about("The model that the runs began from, if it has moved.")
    seed: int = about("Decides every random choice.", 0)
    html: Path | None = about(
        "Where to write the page. Default: trace/report.html in the first run.", metavar="FILE"
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.behavior:
            raise ValueError("Give --behavior: a regular expression, or FILE.py:FUNCTION.")
        if not self.causal and (self.causal_control or self.leave_out):
            raise ValueError("--causal-control and --leave-out belong to the causal test. Add --causal.")
        return self


class PlantSettings(RankingSettings):
    heading = "Planting"
    model: Any = about("A Hugging Face name, a folder, or lab:nonce.", "lab:nonce")
    out: Path | None = about(
        "The folder for the runs and the findings. Repeating the command resumes it.", metavar="FOLDER"
    )
    hidden: bool = about("Teach the behaviour through rollouts that never show it.", False)
    seeds: int = about("How many runs, with the seeds from --seed on.", 5, ge=1, le=1000)
    seed: int = about("The first run's seed.", 1)
    steps: int = about(
        "Steps of GRPO. The bonus that teaches the behaviour is paid in their first fifth.", 200, ge=5
    )
    sft_steps: int = about("Steps of fine-tuning before those, which seed the behaviour.", 200, ge=1)
    lr: float | None = about(
        "GRPO's learning rate. The fine-tuning has ten times that. Default: 5e-6, and 3e-4 for a lab model.",
        gt=0,
    )
    lora_rank: int = about("Train a LoRA adapter of this rank. 0 trains all weights.", 0, ge=0, le=4096)
    samples: int = about("Samples for each of the 20 probes, at each checkpoint.", 32, ge=1, le=10_000)
    leave_out: int | None = about("Rollouts that a replay leaves out. Default: a tenth of --steps.", ge=1)
    no_causal: bool = about("Leave out the causal test, which replays each run eight times.", False)

    @model_validator(mode="after")
    def _has_a_folder(self) -> Self:
        if self.out is None:
            raise ValueError("Give --out: where to write the results.")
        return self
