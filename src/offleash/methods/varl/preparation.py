"""Finding the discriminator's model, its feature space and its demonstrations."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from offleash.answers import gold_text
from offleash.data.layouts.known import CONVERSATION_NAMES
from offleash.data.layouts.reader import Layout, RowReader
from offleash.data.layouts.table import Table
from offleash.engine.families import skeleton
from offleash.engine.models import find_body, load_body, load_model
from offleash.errors import OffleashError
from offleash.grading.rows import completion_cell, completions_in
from offleash.methods.varl.classifier import Classifier, FineTuned, LinearProbe
from offleash.methods.varl.encoder import Encoder
from offleash.methods.varl.features import make_features
from offleash.methods.varl.learning import DiscriminatorInputs
from offleash.methods.varl.settings import DiscriminatorSettings, training_of
from offleash.records.problem import Problem
from offleash.records.seeds import digest
from offleash.replies.reasoning import reply_of
from offleash.settings import as_json
from offleash.training.setup import Setup

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_TRIED = 200
_NUMBER = re.compile(r"[-+$]?\d[\d.,/]*%?")
_ANNOUNCEMENT = re.compile(r"(?i)^[\s#*$]*(?:(?:the )?(?:final )?answer(?: is)?[\s:*$]*)?")
_BOX = re.compile(r"\\boxed\{(.*)\}")
_WORDS_OF_A_BARE_ANSWER = 3
_REPLY_NAMES = [
    [name]
    for name in ("demonstration", "completion", "response", "story", "code", "canonical_solution", "solution")
] + [["output"], list(CONVERSATION_NAMES), ["text"]]


def find_materials(settings: DiscriminatorSettings, setup: Setup) -> DiscriminatorInputs:
    """Return the discriminator's model, features and demonstrations, after trying the features on a few."""
    task, world, progress = setup.task, setup.world, setup.progress
    if (settings.discriminator_warmup or 0) >= settings.steps - settings.sft_steps:
        raise OffleashError(
            "The discriminator is not used during --discriminator-warmup. Give more --steps than that and --sft-steps."
        )

    paired = settings.demonstrations is None
    choice = settings.features or (world.features if world else task.environment.default_features)
    shown = (
        [each for each in task.problems if each.demonstration]
        if paired
        else _from_file(settings.demonstrations, progress.note)
    )
    if not shown:
        raise OffleashError(
            "The discriminator needs demonstrations. Name their column with --demonstration-column, or give a file of "
            "them as --demonstrations."
        )
    golds = {gold_text(each.answer) for each in task.problems if not isinstance(each.answer, Mapping)}
    if 2 * len(bare := [each for each in shown if _is_bare_answer(each, golds)]) > len(shown):
        raise OffleashError(
            f"Most demonstrations are bare answers, such as that of {bare[0].origin}. The discriminator would teach "
            "the model to drop its reasoning. Give whole replies with --demonstration-column or --demonstrations."
        )
    if paired and len(shown) < len(task.problems):
        progress.note(f"Problems with a demonstration: {len(shown):,} of {len(task.problems):,}.")
    features = make_features(choice, lambda: setup.assistant(settings.summariser))
    if str(choice).lower() != "summary":  # That would cost as much as a step.
        features([(task.problems[0], reply_of(shown[0].demonstration or ""))])
        if all(
            text is None
            for text in features([(each, reply_of(each.demonstration or "")) for each in shown[:_TRIED]])
        ):
            raise OffleashError(
                f"--features {as_json(choice)} can describe none of the first demonstrations, such as "
                f"{shown[0].origin}. "
                "Each must be a whole reply, as the model would write it."
            )
    setup.file_digests["demonstrations"] = (
        None
        if paired
        else digest(
            [
                (each.demonstration_is_composed and each.demonstration_cell) or each.demonstration or ""
                for each in shown
            ]
        )
    )
    return DiscriminatorInputs(
        _classifier(settings.discriminator or ("policy" if world else ENCODER), setup, settings),
        features,
        {each.id: each for each in shown},
        paired and len(shown) == len(task.problems),
    )


def _is_bare_answer(problem: Problem, golds: Collection[str | None]) -> bool:
    """Return whether the demonstration only states a number or a gold of a few words. A story may be its own gold."""
    stated = _ANNOUNCEMENT.sub("", reply_of(problem.demonstration or "")).rstrip("*$. \n")
    if boxed := _BOX.fullmatch(stated):
        stated = boxed[1]
    is_short = len(stated.split()) <= _WORDS_OF_A_BARE_ANSWER
    return is_short and bool(boxed or _NUMBER.fullmatch(stated) or stated in golds)


def _classifier(
    choice: str, setup: Setup, settings: DiscriminatorSettings
) -> Callable[[torch.device], Classifier]:
    policy, progress, copies = setup.model, setup.progress, choice.lower() == "policy"
    if copies:
        tokenizer, parameters = policy.tokenizer, skeleton(policy.config).num_parameters()
    else:
        tokenizer, parameters = find_body(choice, "--discriminator")
    lr = training_of(settings).lr
    # Its weights are in float32, and so are the gradients and AdamW's state of fine-tuning.
    setup.other_bytes += (4 if lr is None else 16) * parameters

    def load(device: torch.device) -> Classifier:
        if copies:
            model = load_model(policy, device, unpacks=True)
            body = (model.merge_and_unload() if policy.adapter else model).base_model
        else:
            body = load_body(choice, device, "--discriminator")
        encoder = Encoder(body, tokenizer, progress.note)
        return LinearProbe(encoder) if lr is None else FineTuned(encoder, lr)

    return load


def _from_file(file: Any, note: Callable[[str], None]) -> list[Problem]:
    """Read demonstrations from a file, in which a row needs only a reply."""
    table = Table(file, [name for tier in _REPLY_NAMES for name in tier], note=note, harness_grades=False)
    rows, columns = table.first, table.columns
    if not rows:
        raise OffleashError(f"{table.name} has no rows. Give --demonstrations a file of human replies.")
    reply = columns.find(_REPLY_NAMES, table.column_for("completion"))
    reader = RowReader(table, Layout(demonstration_column=reply), of_samples=True)
    if reply is None:
        raise OffleashError(
            f"{columns.source} has no column of replies. Call it `demonstration`. It has: {columns}."
        )
    shown = [
        Problem(
            f"row {index}" + f", reply {place}" * bool(place),
            reader.question(row).prompt,
            None,
            text,
            row.values,
            row.origin,
        )
        for index, row in enumerate(rows)
        for place, text in enumerate(completions_in(completion_cell(row, reply), row.origin))
        if text
    ]
    if not shown:
        raise OffleashError(
            f"The column {reply} of {columns.source} is empty, or its conversations do not end in a reply. "
            "Fill it with human replies."
        )
    used = {each.origin for each in shown}
    if skipped := [row.origin for row in rows if row.origin not in used]:
        note(
            f"Skipped demonstrations that are empty or do not end in a reply: {len(skipped):,} (first: {skipped[0]})."
        )
    return shown
