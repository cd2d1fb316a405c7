"""Reading the sides of an audit from files, folders, runs and rows in memory."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from offleash.audits.grades import GradeReader
from offleash.audits.layout import ROWS_AT_ONCE, ReadingOptions, SampleLayout, SamplesFile
from offleash.audits.samples import Key, ProblemSamples, Sample, Side
from offleash.data.formats.folders import data_files
from offleash.data.formats.tables import Row, Source, source_name
from offleash.data.layouts.source_row import demonstration_in
from offleash.data.layouts.table import batches
from offleash.data.problems import problem_id
from offleash.errors import OffleashError
from offleash.grading.rows import Grader
from offleash.records.columns import cell, is_blank, is_true, plain_name, structured
from offleash.records.graded_by import GRADED_BY, VERIFIER_OPTIONS, graded_by_of
from offleash.records.problem import Problem, Prompt
from offleash.records.run import RunFolder

Note = Callable[[str], None]

HOW_IT_WAS_ASKED = (
    "temperature",
    "top_p",
    "top_k",
    "max_new_tokens",
    "logit_penalty",
    "prompt_style",
    "played_in",
)
_SETTINGS = (*HOW_IT_WAS_ASKED, "model", "verifier", VERIFIER_OPTIONS, "step", "include_trained")


def as_run(source: Source) -> RunFolder | None:
    if not isinstance(source, str | os.PathLike):
        return None
    run = RunFolder(Path(source).expanduser())
    return run if run.is_run() and run.metrics_file.is_file() else None


def evaluated_steps(run: RunFolder, *, all_of_them: bool = False) -> list[int]:
    """Return the steps at which every eval set was evaluated.

    If the run kept a trained step as its model, later steps are left out unless `all_of_them` is set.
    """
    kept = run.config().kept_step
    sets = [set(files) for files in run.evaluations().values()]
    steps = sorted(set.intersection(*sets)) if sets else []
    return [step for step in steps if all_of_them or not kept or step <= kept]


def judged_step(run: RunFolder) -> int | None:
    """Return the step whose evaluation stands for the run's model or, while it trains, the latest evaluated."""
    steps, kept = evaluated_steps(run), run.config().kept_step
    return kept if kept in steps else max(steps, default=None)


def read_evaluation(run: RunFolder, step: int, options: ReadingOptions, note: Note) -> Side:
    reader = _Reader(f"{run.path} at step {step}", options, note)
    sets = run.evaluations()
    for name, files in sets.items():
        reader.read(SamplesFile(files[step], options, note), benchmark=name if len(sets) > 1 else None)
    return reader.finish()[None]


def read_side(source: Source, options: ReadingOptions, note: Note) -> Side:
    """Read one side's samples. For a run, read the evaluation of its model, or else its latest."""
    folder = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if folder and any(folder.glob("*.safetensors")):
        raise OffleashError(f"{source} is a model. To sample and audit two models, add --data or --task.")
    if run := as_run(source):
        if (step := judged_step(run)) is None:
            raise OffleashError(
                f"{run.path} has no finished evaluation. Sample its model with `offleash eval`."
            )
        return read_evaluation(run, step, options, note)
    [side] = _read_all(source, options, note, by_step=False).values()
    if len(side.settings.get("step", ())) > 1:
        note(
            f"{side.name} holds samples from several steps, which were pooled as if one model had drawn them."
        )
    return side


def read_steps(source: Source, options: ReadingOptions, note: Note) -> dict[int, Side]:
    """Return the samples of each step, from logs that have a `step` column."""
    sides = _read_all(source, options, note, by_step=True)
    return dict(sorted((step, side) for step, side in sides.items() if step is not None))


def _read_all(source: Source, options: ReadingOptions, note: Note, by_step: bool) -> dict[int | None, Side]:
    reader = _Reader(source_name(source), options, note, by_step)
    for stem, file in samples_files(source, options, note):
        reader.read(file, stem=stem)
    return reader.finish()


def samples_files(
    source: Source, options: ReadingOptions, note: Note
) -> Iterator[tuple[str | None, SamplesFile]]:
    """Yield (None, the source) or, for a folder, the name and contents of each file that holds samples."""
    folder = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if folder is None or not folder.is_dir():
        yield None, SamplesFile(source, options, note)
        return
    for path in data_files(folder):
        file = SamplesFile(path, options, note)
        if file.has_samples():
            yield str(path.relative_to(folder).with_suffix("")), file
        elif file.table.first:
            note(
                f"{path} has no id, prompt or completion column, so it was taken for a summary and left out."
            )


class _Reader:
    def __init__(self, name: str, options: ReadingOptions, note: Note, by_step: bool = False) -> None:
        self._name, self._options, self._note, self._by_step = name, options, note, by_step
        self._sides: dict[int | None, Side] = {}
        self._read_grade = GradeReader(options.verifier_threshold)
        self._random = Random(0)

    def read(self, file: SamplesFile, *, benchmark: str | None = None, stem: str | None = None) -> None:
        """Add a file's samples.

        `stem` names a file within a folder, whose other files may use the same ids for different problems.
        """
        table = file.table
        if not table.first:
            return
        layout = SampleLayout(file)
        if stem and not benchmark and self._reuses_ids(table.first, layout):
            benchmark = stem
        with ExitStack() as stack:
            if layout.grade is None and layout.completion:
                grader = stack.enter_context(file.grader(layout.reader, layout.completion))
                self._note(f"The samples of {self._name} were graded here.")
                graded = _graded(file.rows(), layout, grader, table.name, self._note)
            else:
                graded = ((row, layout.samples(row, self._read_grade)) for row in file.rows())
            self._collect(graded, layout, benchmark, stem)

    def finish(self) -> dict[int | None, Side]:
        if not self._sides:
            raise OffleashError(
                f"{self._name} holds no samples. Give a samples file, a folder of them, or a run."
            )
        if partial_scores := self._read_grade.partial:
            self._note(
                f"Samples of {self._name} with a partial score, counted as not correct: {partial_scores:,}. "
                "--verifier-threshold sets the score from which one is."
            )
        return self._sides

    def _collect(
        self,
        graded: Iterable[tuple[Row, Sequence[Sample]]],
        layout: SampleLayout,
        benchmark: str | None,
        stem: str | None,
    ) -> None:
        # A problem's rows are usually adjacent, so the previous row's lookup is reused.
        latest: object = None
        ids_by_prompt: dict[str, str] = {}
        for row, samples in graded:
            values: Mapping[Any, Any] = row.values
            identity = (
                cell(values, layout.id),
                layout.reader.prompt_cells(row),
                values.get(layout.benchmark),
                values.get(layout.step),
            )
            if identity != latest:
                latest = identity
                side = self._side(row, layout)
                key = _key(row, layout, benchmark, ids_by_prompt)
                problem = side.problems.get(key)
                if problem is None:
                    problem = side.problems[key] = self._problem(row, layout, benchmark, stem)
                    _note_settings(side, values)
                else:
                    if layout.prompt_of(row) not in (problem.prompt, None):
                        check_same_prompt(key, problem, self._problem(row, layout, benchmark, stem))
                    if problem.columns.get("file") != stem or identity[3] is not None:
                        _note_settings(side, values)
                    if layout.prompt is None and stem and problem.columns.get("file") != stem:
                        self._note(
                            f"Files of {self._name} share ids and have no prompts, so they were taken for "
                            "more samples of the same problems. If they are not, add a `benchmark` column."
                        )
            assert problem is not None
            if "verifier" in values:
                graded_by = graded_by_of(values)
                if graded_by not in problem.graded_by:
                    problem.graded_by.append(graded_by)
            for sample in samples:
                problem.add(sample, self._random)

    def _side(self, row: Row, layout: SampleLayout) -> Side:
        step = None
        if self._by_step and str(given := cell(row.values, layout.step)).isdecimal():
            step = int(given)
        if step not in self._sides:
            self._sides[step] = Side(self._name if step is None else f"{self._name} at step {step}")
        side = self._sides[step]
        side.knows_truncation |= layout.knows_truncation
        return side

    def _problem(
        self, row: Row, layout: SampleLayout, benchmark: str | None, stem: str | None
    ) -> ProblemSamples:
        fields = {
            f"{name}.{field}": each
            for name, value in row.values.items()
            if isinstance(value, dict)
            for field, each in value.items()
        }
        columns = {
            name: value
            for name, value in (row.values | fields).items()
            if isinstance(value, str | int | float) and len(str(value)) <= 200
        }
        columns |= {name: value for name, value in (("benchmark", benchmark), ("file", stem)) if value}
        solutions: dict[str, None] | None = {} if self._options.keep_solutions else None
        chance = row.values.get("success_probability")
        is_exact = (
            "solution_probabilities" in row.values and layout.grade == "correct" and isinstance(chance, float)
        )
        return ProblemSamples(
            layout.prompt_of(row),
            cell(row.values, layout.answer),
            columns,
            row.origin,
            solutions=solutions,
            tools=layout.reader.question(row).tools if self._options.keep_solutions else (),
            may_be_trained_on=is_true(row.values.get("include_trained")),
            settings={name: row.values.get(name) for name in HOW_IT_WAS_ASKED},
            chance=chance if is_exact else None,
            demonstration=demonstration_in(row.values),
        )

    def _reuses_ids(self, first: Sequence[Row], layout: SampleLayout) -> bool:
        """Return whether the file reuses earlier ids for new problems, as benchmarks counting from 0 do."""
        if layout.id is None or layout.benchmark:
            return False
        earlier = self._sides.get(None, Side("")).problems
        pairs = [(known, row) for row in first if (known := earlier.get(_key(row, layout, None, {})))]
        return bool(pairs) and not any(
            same_prompt(known, self._problem(row, layout, None, None)) for known, row in pairs
        )


def prompt_key(prompt: Prompt, gold: Any = None) -> str:
    """Return a problem's id, which is the same for composed (NFC) and decomposed (NFD) accents."""
    messages = Problem("", prompt).messages
    return problem_id(
        [{**each, "content": unicodedata.normalize("NFC", each["content"])} for each in messages], gold
    )


def without_system(prompt: Prompt) -> Prompt:
    """Remove the system messages, since two models may be asked one question under different ones."""
    return prompt if isinstance(prompt, str) else [each for each in prompt if each["role"] != "system"]


def same_prompt(first: ProblemSamples, second: ProblemSamples) -> bool:
    return (
        not first.prompt
        or not second.prompt
        or first.prompt == second.prompt
        or prompt_key(without_system(first.prompt), first.answer)
        == prompt_key(without_system(second.prompt), second.answer)
    )


def check_same_prompt(key: Key, first: ProblemSamples, second: ProblemSamples) -> None:
    if not same_prompt(first, second):
        raise OffleashError(
            f"The id {key[1]!r} has one prompt in {first.origin} and another in {second.origin}, so it does not name "
            "one problem. Give an --id-column that does, such as the prompt's."
        )


def _key(row: Row, layout: SampleLayout, benchmark: str | None, ids_by_prompt: dict[str, str]) -> Key:
    scope = benchmark or str(cell(row.values, layout.benchmark) or "")
    value = cell(row.values, layout.id) if layout.id else layout.reader.question_cell(row)
    if is_blank(value):
        raise OffleashError(
            f"{row.origin} has no {layout.id or layout.prompt}. Fill it in, or remove the row."
        )
    if layout.id and layout.id != layout.prompt:
        return scope, str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    text = str(layout.reader.prompt_cells(row))
    if text not in ids_by_prompt:
        ids_by_prompt[text] = problem_id(layout.prompt_of(row) or "", tools=layout.reader.question(row).tools)
    return scope, ids_by_prompt[text]


def _graded(
    rows: Iterator[Row], layout: SampleLayout, grader: Grader, name: str, note: Note
) -> Iterator[tuple[Row, list[Sample]]]:
    """Yield each row with its new grades, and with the verifier that gave them in place of any that it named."""
    for batch in batches(rows, ROWS_AT_ONCE):
        for row, (used, verdicts) in zip(batch, grader(batch), strict=True):
            stamp = {"verifier": used.name, GRADED_BY: {"verifier": used.fingerprint}} if used else {}
            yield replace(row, values={**row.values, **stamp}), layout.regraded(row, verdicts)
    if grader.choice:
        note(grader.choice.sentence(name))
    for each in grader.notes():
        note(each)


def _note_settings(side: Side, values: Mapping[str, Any]) -> None:
    by_name = {plain_name(name): value for name, value in values.items()}
    for name in _SETTINGS:
        value = structured(values.get(name, by_name.get(plain_name(name))))
        if isinstance(value, dict):  # Parquet gives each row the fields of all.
            value = {key: each for key, each in value.items() if each is not None}
        if not is_blank(value):
            seen = side.settings.setdefault(name, [])
            value = (
                float(value) if isinstance(value, str) and value.replace(".", "", 1).isdecimal() else value
            )
            if value not in seen and len(seen) < 10:
                seen.append(value)
