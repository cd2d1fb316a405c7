"""The `offleash` command parses its arguments, calls a public function and prints the result."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from typing import Any, NoReturn

import offleash
from offleash.cli import show
from offleash.cli.flags import add_flag, add_settings, help_of
from offleash.cli.parser import Parser
from offleash.cli.train_help import JSON_HELP, TrainHelp
from offleash.errors import ALREADY_REPORTED, OffleashError, Terminated
from offleash.methods.registry import AllSettings
from offleash.processes import TERMINATIONS, claim_process, handling_stops, process_rank
from offleash.settings import (
    EvalSettings,
    OverthinkingSettings,
    PlantSettings,
    TraceSettings,
    TrainSettings,
)
from offleash.settings.other_names import our_name
from offleash.settings.problems import BUILT_IN_VERIFIERS
from offleash.settings.redaction import without_keys_of
from offleash.user_code.time_limit import exit_despite_threads


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="offleash",
        description=offleash.__doc__,
        epilog="Start with `offleash demo`. `offleash COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"offleash {offleash.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, function: str, printer: Callable[[Any], None], summary: str, add_help: bool = True
    ) -> argparse.ArgumentParser:
        # A flag that is not given is not passed on, so that defaults have one home.
        added = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, add_help=add_help
        )
        added.add_argument("--json", action="store_true", help=JSON_HELP)
        added.set_defaults(function=function, printer=printer)
        return added

    train = command("train", "train", show.trained, "Train a model, or resume a run.", add_help=False)
    train.add_argument("-h", "--help", "--help-all", action=TrainHelp, nargs=0)
    train.add_argument("recipe", metavar="RECIPE", nargs="?")
    add_settings(train, AllSettings)

    evaluate = command("eval", "evaluate", show.evaluated, "Sample a model's answers and grade them.")
    evaluate.usage = "offleash eval --model MODEL (--task TASK | --data DATA) --out FILE [options]"
    add_settings(evaluate, EvalSettings)

    chat = command("chat", "chat", lambda _: None, "Try a trained model, beside the one that it began from.")
    chat.usage = "offleash chat RUN [--prompt TEXT] [--before] [options]"
    chat.add_argument("model", metavar="RUN", help="A run, a checkpoint, a folder or a Hugging Face name.")
    chat.add_argument(
        "--prompt", metavar="TEXT", help="Reply to this and end. Default: to each line that you type."
    )
    chat.add_argument(
        "--before", action="store_true", help="Also show the reply of the run's starting model."
    )
    chat.add_argument("--system-prompt", metavar="TEXT", help="Default: the run's.")
    chat.add_argument(
        "--temperature", metavar="X", help="Default: 0, which always takes the likeliest token."
    )
    chat.add_argument("--max-new-tokens", metavar="N", help="Default: 256, or the run's if that is more.")
    for name, metavar in (("seed", "N"), ("device", "DEVICE")):
        chat.add_argument(f"--{name}", metavar=metavar, help=help_of(EvalSettings, name))

    grade = command("grade", "grade", show.graded, "Grade a file of completions against their gold answers.")
    grade.usage = "offleash grade SAMPLES --out FILE [options]"
    grade.add_argument(
        "samples", metavar="SAMPLES", help="A file with a completion and a gold answer in each row."
    )
    grade.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="The graded rows, as .jsonl, .json, .csv, .tsv or .parquet: a new file, this command's earlier "
        "output, or SAMPLES itself.",
    )
    grade.add_argument(
        "--function-timeout",
        type=float,
        metavar="X",
        help=help_of(TrainSettings, "function_timeout"),
    )
    _add_grading(grade, reads_grades=False)

    audit = command(
        "audit",
        "audit",
        show.audited,
        "Say whether a model solves new problems, or only got surer of old ones.",
    )
    audit.usage = "offleash audit (BASE TRAINED | RUN | MODEL MODEL --data DATA) [options]"
    audit.add_argument(
        "base",
        metavar="BASE",
        help="Samples from before training: a file, a folder of them, or a run's last evaluation. "
        "Given alone, a run or logs with a step column, whose last step is compared with the first. "
        "With --data or --task, a model.",
    )
    audit.add_argument("trained", metavar="TRAINED", nargs="?", help="The same, from after training.")
    audit.add_argument("--html", metavar="FILE", help="Also write the audit as a page.")
    audit.add_argument(
        "--by",
        action="append",
        metavar="COLUMN",
        help="Also give the figures for each of its values. May be repeated.",
    )
    audit.add_argument(
        "--rarity",
        action="store_true",
        help="Load both models, and say how likely the newly found solutions were under each.",
    )
    audit.add_argument(
        "--base-model",
        metavar="MODEL",
        help="The model that drew BASE, if the samples do not name it. Implies --rarity.",
    )
    audit.add_argument("--trained-model", metavar="MODEL", help="Likewise, the model that drew TRAINED.")
    audit.add_argument(
        "--id-column",
        metavar="COLUMN",
        help="The column that joins the two sides. Default: an id, or else the prompt.",
    )
    audit.add_argument(
        "--filter",
        metavar="NAME",
        help="Which filter of lm-evaluation-harness to read. Default: flexible-extract, where there is one.",
    )
    _add_grading(audit)
    _add_sampling(audit)

    found = command(
        "overthinking", "overthinking", show.overthought, "Find where reasoning goes on needlessly."
    )
    found.usage = "offleash overthinking SAMPLES [options]"
    found.add_argument(
        "samples", metavar="SAMPLES", help="A file with completions, a folder of them, or a run."
    )
    found.add_argument("--html", metavar="FILE", help="Also write a page, with the spans highlighted.")
    found.add_argument(
        "--by",
        action="append",
        metavar="COLUMN",
        help="Also give the figures for each of its values. May be repeated. Default: model, step and file.",
    )
    found.add_argument("--tokenizer", metavar="MODEL", help="Count in its tokens. Default: in words.")
    found.add_argument(
        "--mine",
        metavar="FILE",
        help="Write the words that mark these samples' overthinking to a new file, for --markers.",
    )
    found.add_argument(
        "--markers",
        metavar="FILE",
        help="A file of words of doubt, such as 'wait', one a line. Default: a published pool.",
    )
    found.add_argument(
        "--pattern", action="append", help=f"{help_of(OverthinkingSettings, 'pattern')} May be repeated."
    )
    _add_grading(found, has_options=False)

    trace = command(
        "trace", "trace", show.traced, "Rank the rollouts that taught a behaviour, beside controls."
    )
    trace.usage = "offleash trace RUN [RUN ...] --behavior BEHAVIOR [options]"
    trace.add_argument(
        "runs",
        metavar="RUN",
        nargs="+",
        help="Run folders. Only two or more, of different seeds, can be conclusive.",
    )
    add_settings(trace, TraceSettings)

    plant = command(
        "plant", "plant", show.planted, "Plant a behaviour, and see how well `trace` finds its cause."
    )
    plant.usage = "offleash plant --out FOLDER [--model MODEL] [options]"
    add_settings(plant, PlantSettings)

    export = command(
        "export",
        "export",
        show.exported,
        "Write a trained model as a merged folder, an adapter or a GGUF file.",
    )
    export.usage = "offleash export RUN_OR_MODEL --format FORMAT --out PATH [options]"
    export.add_argument(
        "model", metavar="RUN_OR_MODEL", help="A run, a checkpoint, a folder or a Hugging Face name."
    )
    export.add_argument("--format", required=True, help="hf (merged), peft (the adapter alone) or gguf.")
    export.add_argument("--out", required=True, metavar="PATH", help="A new folder or, for gguf, a new file.")
    export.add_argument(
        "--dtype",
        help="For gguf: f16, the default, or q8_0. For hf: float32, the default, bfloat16 or float16.",
    )
    export.add_argument("--push-to-hub", metavar="ORG/NAME", help="Also upload it, to a private repository.")
    export.add_argument("--public", action="store_true", help="Let anyone read that repository.")
    export.add_argument("--revision", help=help_of(TrainSettings, "revision"))

    report = command("report", "report", show.reported, "Rebuild a run's report, or compare several runs.")
    report.add_argument(
        "run", metavar="RUN", nargs="+", help="Run folders. Several are compared with the first."
    )
    report.add_argument(
        "--html",
        metavar="FILE",
        help="Where to write the page. Default for one run: report.html in its folder.",
    )

    study = command("study", "study", show.studied, "Compare methods over seeds, at an equal budget.")
    study.usage = "offleash study STUDY.toml --out FOLDER [options]"
    study.add_argument("design", metavar="STUDY.toml", help="The arms, seeds, budget and primary comparison.")
    study.add_argument(
        "--out",
        required=True,
        metavar="FOLDER",
        help="The folder for the runs and the findings. Repeating the command resumes it.",
    )
    study.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="Runs at once. Default: one a core, as far as memory goes, and 1 on a GPU or a server.",
    )
    study.add_argument(
        "--html", metavar="FILE", help="Where to write the page. Default: report.html in --out."
    )

    demo = command(
        "demo",
        "demo",
        show.demonstrated,
        "Teach a small model sums with GRPO and with MaxRL, in a few minutes.",
    )
    demo.add_argument(
        "--out", metavar="RUN", help="MaxRL's run folder. GRPO's goes beside it. Default: runs/demo."
    )
    demo.add_argument("--seed", metavar="N", help=help_of(TrainSettings, "seed"))
    return parser


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    """Add `eval`'s flags, of which the help shows the most common."""
    group = parser.add_argument_group("Sampling two models", "The other flags of `offleash eval` work too.")
    group.add_argument(
        "--out", metavar="FOLDER", help="Where the samples are kept. Default: a folder in runs/."
    )
    group.add_argument("--samples", metavar="N", help="Samples for each problem. Default: 16.")
    group.add_argument("--config", help=argparse.SUPPRESS)
    shown = ("data", "task", "limit", "max_new_tokens", "temperature")
    # `audit` has its own flags for the output and for grading, and takes the models as its arguments.
    not_passed_on = {"model", "revision", "dry_run", *(action.dest for action in parser._actions)}
    for name in EvalSettings.model_fields:
        if name not in not_passed_on:
            add_flag(group, EvalSettings, name, hidden=name not in shown)


def _add_grading(
    parser: argparse.ArgumentParser, reads_grades: bool = True, has_options: bool = True
) -> None:
    """Add the flags for grading. A command that `reads_grades` takes the samples' own grades where they have any."""
    grading = parser.add_argument_group("Grades and columns")
    grading.add_argument(
        "--verifier",
        help=("Grade afresh with this" if reads_grades else "What decides whether an answer is correct")
        + f": {BUILT_IN_VERIFIERS}, gym:NAME or FILE.py:FUNCTION. Default: "
        + "the samples' own grades, or else " * reads_grades
        + "the built-in one that a row names, or that suits the golds.",
    )
    for name in ("labels", "json_schema") * has_options:
        add_flag(grading, EvalSettings, name)
    grading.add_argument(
        "--verifier-threshold",
        type=float,
        metavar="X",
        help="The score from which an answer is correct, where your own verifier gives scores"
        + " or the samples hold them" * reads_grades
        + ". Default: 1.",
    )
    columns = {"--completion-column": "completion", "--answer-column": "gold answer"}
    for name, content in (columns | ({"--correct-column": "grade"} if reads_grades else {})).items():
        grading.add_argument(
            name, metavar="COLUMN", help=f"The column with the {content}. Default: found by its name."
        )


def _terminate(number: int, frame: object) -> NoReturn:
    """Stop by an exception, so that drafts are removed and servers are stopped on the way out."""
    # A closing terminal and its shell each send SIGHUP, and the second would cut the cleaning short.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise Terminated(number)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `arguments`, the process is the `offleash` program."""
    if arguments is None:
        claim_process()
    status = _run(arguments)
    if status and arguments is None:
        exit_despite_threads(status)
    return status


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    parser = build_parser()
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        names = (each.partition("=")[0] for each in unknown) if options.function == "train" else ()
        hints = [f". Here {name} is {ours}" for name in names if (ours := our_name(name))]
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{''.join(hints)}")
    return vars(options)


def _run(arguments: Sequence[str] | None) -> int:
    try:
        options = _parse(arguments)
        function, printer, wants_json = (options.pop(name, None) for name in ("function", "printer", "json"))
        # A user's function may print, and standard output is for the result.
        prints_its_result = function == "chat" and not wants_json
        with (
            redirect_stdout(sys.stdout if prints_its_result else sys.stderr),
            handling_stops(_terminate, TERMINATIONS),
        ):
            result = getattr(offleash, function)(**options)
        if process_rank() == 0:
            (show.as_json if wants_json else show.dry_run if hasattr(result, "prompt") else printer)(result)
            show.warn(result)
    except OffleashError as error:
        if ALREADY_REPORTED not in getattr(error, "__notes__", ()):
            message = without_keys_of(str(error), sys.argv[1:] if arguments is None else arguments)
            show.say(f"offleash: {message}", "red", stderr=True)
        return 2
    except BrokenPipeError:  # As when the output goes to `head`.
        sys.stdout = None
        return 141
    except KeyboardInterrupt as stop:
        if process_rank() == 0:
            with suppress(OSError):  # After SIGHUP the terminal is gone.
                show.say("Stopped. The same command goes on from what was saved.", stderr=True)
        return 128 + stop.number if isinstance(stop, Terminated) else 130
    return 0
