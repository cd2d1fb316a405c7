"""Grading JSON by its value, and against a schema where the row or the command gives one."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from offleash.answers.json_values import NoJson, compared_fields, json_in, same_json
from offleash.data.problems import filter_problems
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.records.columns import plain_name, structured
from offleash.records.problem import AnyProblemSet, Problem
from offleash.records.seeds import digest
from offleash.records.tool_use import without_nulls
from offleash.replies.reasoning import reply_of
from offleash.settings.base import listed

RIGHT_FIELDS = "right_fields"
_SCHEMA_COLUMNS = set(map(plain_name, ("json_schema", "schema", "response_schema", "response_format")))
_SCHEMA_KEYWORDS = {"$schema", "$ref", "properties", "items", "anyOf", "oneOf", "allOf", "enum", "required"}
_TYPES = ("object", "array", "string", "number", "integer", "boolean")
_SHOWN_FIELDS, _LONGEST_EXTRACTED = 5, 1000


class UnusableSchema(OffleashError):
    pass


class JsonVerifier(Verifier):
    """A reply is correct if its value equals the gold and fits the schema. Either alone is enough to grade by."""

    name, reads_columns = "json", True

    def __init__(self, schema: Any = None) -> None:
        self._schema = _read_schema(schema) if isinstance(schema, str | os.PathLike) else schema
        if self._schema is not None:
            _violation(None, self._schema, "--json-schema")

    @property
    def options(self) -> dict[str, Any]:
        return {} if self._schema is None else {"json_schema": self._schema}

    @property
    def fingerprint(self) -> str:
        return super().fingerprint + f", {digest(self._schema)}" * (self._schema is not None)

    def accepts(self, gold: Any) -> bool:
        is_broken = isinstance(gold, str) and gold.lstrip()[:1] in "{[`" and json_in_gold(gold) is None
        return not is_broken

    def check(self, problems: AnyProblemSet) -> AnyProblemSet:
        faults: list[UnusableSchema] = []

        def can_be_passed(problem: Problem) -> bool:
            schema = self._schema_of(problem)
            try:
                violation = _violation(_gold_of(problem), schema, problem.origin)
            except UnusableSchema as fault:
                faults.append(fault)
                return False
            return schema is not None if problem.answer is None else violation is None

        usable = set(map(id, filter(can_be_passed, problems.problems)))
        remedy = "Name the gold's column with --answer-column, or give another --json-schema."
        need = "a gold that fits its schema, or else a usable schema"
        return filter_problems(
            problems, lambda each: id(each) in usable, need, str(faults[0]) if faults else remedy
        )

    def with_demonstrations(self, problems: AnyProblemSet) -> AnyProblemSet:
        written = (replace(each, demonstration=_demonstration_of(each)) for each in problems.problems)
        return replace(problems, problems=tuple(written))

    def verify_one(self, attempt: Attempt) -> Verdict:
        problem = attempt.problem
        gold, schema = _gold_of(problem), self._schema_of(problem)
        if gold is None and schema is None:
            return Verdict(None)
        kind = type(gold) if gold is not None else _kind_in(schema)
        try:
            given = json_in(attempt.reply, kind)
            padded = given if isinstance(problem.answer, str) else _with_nulls_of(gold, given)
            fields = {} if gold is None else dict(compared_fields(gold, padded))
            fault = _violation(given, schema, problem.origin)
        except (NoJson, RecursionError, OverflowError) as error:
            return Verdict(False, feedback=str(error), measures={} if gold is None else {RIGHT_FIELDS: 0.0})
        if wrong := [path for path, is_right in fields.items() if not is_right]:
            fault = fault or f"These fields are wrong, missing or extra: {', '.join(wrong[:_SHOWN_FIELDS])}."
        extracted = json.dumps(given, sort_keys=True, ensure_ascii=False)[:_LONGEST_EXTRACTED]
        measures = {RIGHT_FIELDS: fmean(fields.values())} if fields else {}
        return Verdict(fault is None, extracted, feedback=fault, measures=measures)

    def _schema_of(self, problem: Problem) -> Any:
        cells = (value for name, value in problem.columns.items() if plain_name(name) in _SCHEMA_COLUMNS)
        return next(filter(None, map(_schema_in, cells)), self._schema)


def json_in_gold(gold: Any) -> dict[str, Any] | list[Any] | None:
    """Return the object or array that a gold is, also as text, in a fence or after a reasoning block."""
    held = structured(gold)
    if isinstance(held, str) and held.rstrip().endswith(("}", "]", "```")):
        held = structured(reply_of(held).strip().strip("`").removeprefix("json"))
    return held if isinstance(held, dict | list) else None


def _gold_of(problem: Problem) -> Any:
    # A list of one item is that item in `answer`.
    gold = problem.ground_truth if isinstance(problem.ground_truth, list) else problem.answer
    if (held := json_in_gold(gold)) is not None or not isinstance(gold, str):
        return gold if held is None else held
    try:
        return json_in(gold, str)
    except NoJson:
        return gold


def _demonstration_of(problem: Problem) -> str | None:
    written, gold = problem.demonstration, _gold_of(problem)
    is_the_gold = written is None or structured(written) in (gold, problem.answer)
    if not (is_the_gold and isinstance(gold, dict | list)):
        return written
    with suppress(NoJson):
        if same_json(json_in(written or "", type(gold)), gold):
            return written
    return json.dumps(gold, ensure_ascii=False, default=str)


def _with_nulls_of(gold: Any, given: Any) -> Any:
    """Add the gold's null fields that the reply leaves out, since Parquet gives each row the fields of all."""
    if isinstance(gold, list) and isinstance(given, list):
        return [*map(_with_nulls_of, gold, given), *given[len(gold) :]]
    if not (isinstance(gold, dict) and isinstance(given, dict)):
        return given
    nulls = {key: None for key, value in gold.items() if value is None}
    return nulls | {key: _with_nulls_of(gold.get(key), value) for key, value in given.items()}


def _kind_in(schema: Mapping[str, Any]) -> type:
    types = listed(schema.get("type", "string" if "enum" in schema else "object"))
    return dict if "object" in types else list if "array" in types else str


def _schema_in(cell: Any) -> Mapping[str, Any] | None:
    """Return the JSON Schema in a cell, also inside OpenAI's `response_format`. A database's schema is none."""
    held = structured(cell)
    for wrapper in ("json_schema", "schema"):
        if isinstance(held, Mapping) and isinstance(held.get(wrapper), Mapping):
            held = held[wrapper]
    is_schema = isinstance(held, Mapping) and (held.keys() & _SCHEMA_KEYWORDS or held.get("type") in _TYPES)
    # Parquet pads with nulls, and in a schema only these two can be null.
    return without_nulls(held, keep=("const", "default")) if is_schema else None


def _read_schema(path: str | os.PathLike[str]) -> Any:
    try:
        held = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OffleashError(f"Cannot read {path}: {error}. Give --json-schema a JSON file.") from None
    if (schema := _schema_in(held)) is None:
        raise OffleashError(
            f"{path} holds no JSON Schema. Give --json-schema one with a `type` or `properties`."
        )
    return schema


def _violation(value: Any, schema: Any, origin: str) -> str | None:
    if schema is None:
        return None
    from jsonschema import SchemaError
    from referencing.exceptions import Unresolvable

    try:
        error = next(_validator(json.dumps(schema)).iter_errors(value), None)
    except SchemaError as fault:
        raise UnusableSchema(
            f"{origin}: the schema is not valid at {fault.json_path}: {fault.message[:200]}. Correct it."
        ) from None
    except Unresolvable as missing:
        raise UnusableSchema(
            f"{origin}: the schema refers to {missing.ref}, and nothing is fetched. Put that in its $defs."
        ) from None
    return error and f"The value does not fit the schema at {error.json_path}: {error.message[:200]}."


@lru_cache(maxsize=4096)
def _validator(schema_text: str) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = json.loads(schema_text)
    kind = validator_for(schema, default=Draft202012Validator)
    kind.check_schema(schema)
    return kind(schema, registry=Registry())  # Without a registry of its own, it would fetch a `$ref`.
