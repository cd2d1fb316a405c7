"""Flattening the sample logs of lm-evaluation-harness (`--log_samples`) into ordinary rows."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from offleash.data.formats.tables import Row
from offleash.errors import OffleashError
from offleash.records.columns import structured

POOLED = "grades_are_pooled"
"""If this column is true, the row says how many of its completions are correct, but not which."""

_TASK = re.compile(r"samples_([^/\\]+)_\d{4}-\d\d-\d\dT[\d.-]+\.\w+, \w+ \d+$")
# `correct` is what `offleash grade` adds. `exact_match` fails right answers that `math_verify` accepts.
_METRICS = ("correct", "math_verify", "exact_match", "acc")
_PASS_RATES = ("pass@1", "pass_at_1")
_LENIENT_FILTER = "flexible-extract"


def is_harness_row(values: Mapping[str, Any]) -> bool:
    """Return whether the harness logged this row.

    Offleash's samples of a log's problems carry the log's columns too, but they also have a `completion`.
    """
    return {"doc_id", "doc", "resps"} <= values.keys() and "completion" not in values


class HarnessLog:
    """Read with one filter for each task, and one metric as the grade."""

    def __init__(
        self,
        rows: Iterable[Row],
        name: str,
        chosen_filter: str | None,
        metric: str | None,
        with_grades: bool,
        note: Callable[[str], None],
    ) -> None:
        """Choose each task's filter.

        `with_grades` is false for a command that regrades, or needs no grades.
        """
        self._metric, self._with_grades, self._note = metric, with_grades, note
        filters: dict[str | None, dict[Any, None]] = {}
        for row in rows:
            filters.setdefault(_task(row), {})[row.values.get("filter")] = None
        self._filters = {}
        for task, found in filters.items():
            wanted = chosen_filter or (_LENIENT_FILTER if _LENIENT_FILTER in found else next(iter(found)))
            names = ", ".join(map(str, found))
            if wanted not in found:
                raise OffleashError(f"{name} has no filter {wanted!r}. Give --filter one of: {names}.")
            if len(found) > 1 and not chosen_filter:
                note(f"Of the filters {names}, {wanted} was used. In `audit`, --filter chooses another.")
            self._filters[task] = wanted

    def is_sample(self, row: Row) -> bool:
        """Return whether the row is of the chosen filter. The harness logs each document once per filter."""
        return bool(row.values.get("filter") == self._filters[_task(row)])

    def flattened(self, row: Row) -> Row:
        try:
            return replace(row, values=self._values(row), stored=row.values)
        except (KeyError, IndexError, TypeError, AttributeError, ValueError):
            raise OffleashError(
                f"{row.origin} is not as lm-evaluation-harness writes a row. Name its metric with --correct-column."
            ) from None

    def _values(self, row: Row) -> dict[str, Any]:
        values = row.values
        document, responses = structured(values["doc"]), structured(values["resps"])[0]
        arguments = structured(values.get("arguments"))
        request = arguments.get("gen_args_0", {}) if isinstance(arguments, Mapping) else {}
        generation = request["arg_1"] if isinstance(request.get("arg_1"), Mapping) else {}
        # The document, not the request, is the problem: two models' requests differ by their chat templates.
        flat = {
            **document,
            **values,
            "doc": document,
            "benchmark": _task(row),
            "temperature": generation.get("temperature"),
            "max_new_tokens": generation.get("max_gen_toks"),
        }
        if not all(isinstance(response, str) for response in responses):  # These are likelihoods.
            flat.pop("completion", None)
            return flat | {"correct": self._grade(values)}
        if len(responses) > 1:
            return flat | {"completion": responses, **self._grades_of_repeats(values, len(responses))}
        flat |= {"completion": responses[0], "correct": self._grade(values)}
        [extracted, *_] = structured(values.get("filtered_resps")) or responses
        if isinstance(extracted, str) and extracted != responses[0] and "correct" not in values:
            flat["extracted"] = extracted
        return flat

    def _grade(self, values: Mapping[str, Any]) -> Any:
        if not self._with_grades:
            return None
        if self._metric:
            return values[self._metric]
        logged = list(structured(values.get("metrics")) or ())
        usable = [name for name in dict.fromkeys((*_METRICS, *_PASS_RATES, *logged)) if name in values]
        if len(usable) > 1 and usable[0] != "correct":
            self._note(
                f"The harness's grade is its {usable[0]}, and not its {' or '.join(usable[1:])}. "
                "In `audit`, --correct-column chooses another."
            )
        return values[usable[0]] if usable else None

    def _grades_of_repeats(self, values: Mapping[str, Any], count: int) -> dict[str, Any]:
        """Return the grades of a document's repeated samples.

        The harness scores them together, so only a pass@1 metric tells how many were correct.
        """
        if not self._with_grades:
            return {"correct": None}
        if isinstance(grades := structured(values.get("correct")), list):
            return {"correct": grades}
        for name in _PASS_RATES:
            if name in values:
                passed = round(float(values[name]) * count)
                return {"correct": [True] * passed + [False] * (count - passed), POOLED: 0 < passed < count}
        self._note("The harness grades a document's repeats as one, so each response is graded here.")
        return {"correct": None}


def _task(row: Row) -> str | None:
    """Return the harness task of a row, which only the file's name gives."""
    named = _TASK.search(row.origin)
    return named[1] if named else None
