"""The `offleash` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any, NoReturn

import offleash
from offleash.cli import show
from offleash.cli.flags import add_settings
from offleash.errors import TOLD, OffleashError, Terminated
from offleash.processes import process_rank
from offleash.settings import (
    EvalSettings,
    MarkerSettings,
    OverthinkingSettings,
    PlantSettings,
    TraceSettings,
    TrainSettings,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OffleashError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="offleash", description=offleash.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"offleash {offleash.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, function: str, printer: Callable[[Any], None], summary: str
    ) -> argparse.ArgumentParser:
        # A flag that is not given is not passed on, so that defaults have one home.
        added = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        added.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
        added.set_defaults(function=function, printer=printer)
        return added

    train = command("train", "train", show.trained, "Train a model, or resume a run.")
    train.usage = "offleash train RECIPE --model MODEL (--task TASK | --data DATA) --out RUN [options]"
    train.add_argument("recipe", metavar="RECIPE", help=TrainSettings.model_fields["recipe"].description)
    add_settings(train, TrainSettings)

    evaluate = command("eval", "evaluate", show.evaluated, "Sample a model's answers and grade them.")
    evaluate.usage = (
        "offleash eval --model MODEL (--task TASK | --data DATA) --samples N --out FILE [options]"
    )
    add_settings(evaluate, EvalSettings)

    grade = command("grade", "grade", show.graded, "Grade a file of completions against their golds.")
    grade.add_argument(
        "samples", metavar="SAMPLES", help="A file with a completion and an answer in each row."
    )
    grade.add_argument("--out", required=True, metavar="FILE", help="Where to write the graded rows.")
    _add_grading(grade)

    audit = command("audit", "audit", show.audited, "Say whether training discovered, or only sharpened.")
    audit.add_argument(
        "base", metavar="BASE", help="A samples file, a folder of them, or a run. Alone, a run."
    )
    audit.add_argument("trained", metavar="TRAINED", nargs="?", help="The same, after training.")
    audit.add_argument("--html", metavar="FILE", help="Also write the audit as a page.")
    audit.add_argument(
        "--by", action="append", metavar="COLUMN", help="Also give the figures for each of its values."
    )
    audit.add_argument(
        "--rarity", action="store_true", help="Score the gained solutions under the samples' models."
    )
    audit.add_argument("--base-model", metavar="MODEL", help="For --rarity, which it implies.")
    audit.add_argument("--trained-model", metavar="MODEL", help="Likewise.")
    audit.add_argument("--id-column", metavar="COLUMN", help="The column that joins the two sides.")
    audit.add_argument("--correct-column", metavar="COLUMN", help="The column with the grade.")
    audit.add_argument("--filter", metavar="NAME", help="Which filter of lm-evaluation-harness to read.")
    _add_grading(audit)

    found = command(
        "overthinking", "overthinking", show.overthought, "Find where reasoning goes on needlessly."
    )
    found.add_argument(
        "samples", metavar="SAMPLES", help="A file with completions, a folder of them, or a run."
    )
    found.add_argument("--html", metavar="FILE", help="Also write a page, with the spans highlighted.")
    found.add_argument(
        "--by",
        action="append",
        metavar="COLUMN",
        help="Give the figures for each of its values. Default: model.",
    )
    found.add_argument("--tokenizer", metavar="MODEL", help="Count in its tokens. Default: in words.")
    found.add_argument(
        "--mine", metavar="FILE", help="Write these traces' own markers, to edit and train with."
    )
    found.add_argument("--markers", metavar="FILE", help=MarkerSettings.model_fields["markers"].description)
    found.add_argument(
        "--pattern", action="append", help=OverthinkingSettings.model_fields["pattern"].description
    )
    found.add_argument("--correct-column", metavar="COLUMN", help="The column with the grade.")
    _add_grading(found)

    trace = command(
        "trace", "trace", show.traced, "Rank the rollouts that taught a behaviour, beside controls."
    )
    trace.usage = "offleash trace RUN [RUN ...] --behavior REGEX [options]"
    trace.add_argument("runs", metavar="RUN", nargs="+", help="Run folders, best of several seeds.")
    add_settings(trace, TraceSettings)

    plant = command(
        "plant", "plant", show.planted, "Plant a behaviour, and see how well `trace` finds its cause."
    )
    plant.usage = "offleash plant --out FOLDER [--model MODEL] [options]"
    add_settings(plant, PlantSettings)

    export = command("export", "export", show.exported, "Write a trained model in the form that you ship.")
    export.add_argument("model", metavar="RUN_OR_MODEL", help="A run, a folder or a Hugging Face name.")
    export.add_argument("--format", required=True, help="hf (merged), peft (the adapter alone) or gguf.")
    export.add_argument("--out", required=True, metavar="PATH", help="A new folder or, for gguf, a new file.")
    export.add_argument(
        "--dtype",
        help="For gguf: f16, the default, or q8_0. For hf: float32, the default, bfloat16 or float16.",
    )
    export.add_argument("--revision", help=TrainSettings.model_fields["revision"].description)

    report = command("report", "report", show.reported, "Rebuild a run's report, also while it is going.")
    report.add_argument("run", metavar="RUN", help="A run folder.")
    report.add_argument("--html", metavar="FILE", help="Where to write it. Default: report.html in the run.")

    study = command("study", "study", show.studied, "Compare methods over seeds, at an equal budget.")
    study.add_argument("design", metavar="STUDY.toml", help="The arms, seeds, budget and primary comparison.")
    study.add_argument("--out", required=True, metavar="FOLDER", help="Repeating the command resumes it.")
    study.add_argument(
        "--workers", type=int, metavar="N", help="Runs at once. Default: one a core, as far as memory goes."
    )
    study.add_argument(
        "--html", metavar="FILE", help="Where to write the page. Default: report.html in --out."
    )

    demo = command("demo", "demo", show.trained, "Teach a small model sums, in a few minutes on a laptop.")
    demo.add_argument("--out", metavar="RUN", help="The run folder. Default: runs/demo.")
    demo.add_argument("--seed", metavar="N", help="Decides every random choice. Default: 0.")
    return parser


def _add_grading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verifier",
        help="math, countdown, exact, code, gym:NAME or FILE.py:FUNCTION. Default: by the golds.",
    )
    parser.add_argument(
        "--verifier-threshold",
        type=float,
        metavar="X",
        help="The score from which a function's verdict is correct. Default: 1.",
    )
    parser.add_argument("--completion-column", metavar="COLUMN", help="The column with the completion.")
    parser.add_argument("--answer-column", metavar="COLUMN", help="The column with the gold answer.")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = vars(build_parser().parse_args(arguments))
        function, printer, wants_json = (options.pop(name, None) for name in ("function", "printer", "json"))
        with redirect_stdout(
            sys.stderr
        ):  # A user's function may print, and standard output is for the result.
            result = getattr(offleash, function)(**options)
        if process_rank() == 0:
            (show.as_json if wants_json else show.dry_run if hasattr(result, "prompt") else printer)(result)
            show.warn(result)
    except OffleashError as error:
        if TOLD not in getattr(error, "__notes__", ()):
            show.say(f"offleash: {error}", "red", stderr=True)
        return 2
    except BrokenPipeError:  # As when the output goes to `head`.
        sys.stdout = None
        return 141
    except KeyboardInterrupt as stop:
        if process_rank() == 0:
            show.say("Stopped. The same command goes on from what was saved.", stderr=True)
        return 143 if isinstance(stop, Terminated) else 130
    return 0
