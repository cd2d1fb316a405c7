"""The sample logs of lm-evaluation-harness (`--log_samples`), as rows in our own names."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from offleash.errors import OffleashError
from offleash.records.tables import Row

_FILE_NAME = re.compile(r"samples_(.+)_\d{4}-\d\d-\d\dT[\d.-]+")
_METRICS = ("exact_match", "math_verify", "acc")
_LENIENT_FILTER = "flexible-extract"


def is_harness_row(values: Mapping[str, Any]) -> bool:
    return {"doc_id", "doc", "resps"} <= values.keys()


def harness_rows(
    read: Callable[[], Iterable[Row]],
    stem: str,
    chosen_filter: str | None,
    metric: str | None,
    note: Callable[[str], None],
) -> Iterator[Row]:
    """The harness logs each document once for each of the task's filters, so only one filter's rows are samples."""
    filters = list(dict.fromkeys(row.values.get("filter") for row in read()))
    wanted = chosen_filter or (_LENIENT_FILTER if _LENIENT_FILTER in filters else filters[0])
    named = _FILE_NAME.fullmatch(stem)
    task = named[1] if named else None
    if wanted not in filters:
        raise OffleashError(
            f"{stem} has no filter {wanted!r}. Give --filter one of: {', '.join(map(str, filters))}."
        )
    if len(filters) > 1 and not chosen_filter:
        note(f"Of the filters {', '.join(map(str, filters))}, {wanted} was used. --filter chooses another.")
    for row in read():
        if row.values.get("filter") == wanted:
            try:
                yield Row(row.origin, _sample(row.values, task, metric, note))
            except (KeyError, IndexError, TypeError, AttributeError):
                raise OffleashError(
                    f"{row.origin} is not as lm-evaluation-harness writes a row. Name its metric with --correct-column."
                ) from None


def _sample(
    values: Mapping[str, Any], task: str | None, metric: str | None, note: Callable[[str], None]
) -> dict[str, Any]:
    document, responses = values["doc"], values["resps"][0]
    request = (values.get("arguments") or {}).get("gen_args_0", {})
    generation = request["arg_1"] if isinstance(request.get("arg_1"), Mapping) else {}
    # The document, not the request, is the problem: two models' requests differ by their chat templates.
    question = next(
        (document[name] for name in ("question", "problem", "prompt", "query") if name in document), None
    )
    sample = {
        **{f"doc.{name}": value for name, value in document.items()},
        "id": values["doc_id"],
        "benchmark": task,
        "prompt": question if isinstance(question, str) else values.get("doc_hash"),
        "answer": values.get("target"),
        "temperature": generation.get("temperature"),
        "max_new_tokens": generation.get("max_gen_toks"),
    }
    generated = all(isinstance(response, str) for response in responses)
    if generated and len(responses) > 1:
        note("The harness grades a document's repeats as one, so each response was graded here.")
        return sample | {"completion": responses}
    metric = metric or next((name for name in _METRICS if name in values), None) or values["metrics"][0]
    if not generated:
        return sample | {"correct": values[metric]}
    extracted = values["filtered_resps"][0]
    sample |= {"correct": values[metric], "completion": responses[0]}
    return sample if extracted == responses[0] else sample | {"extracted": extracted}
