"""`auto` is a choice of one of the other recipes, and of its settings, from a look at the problems and the model.

The one right reply is known        imitate it
Only a verifier knows               MaxRL, after imitating any worked solutions if the model seldom succeeds
A verifier, and good examples too   imitate those first, and then MaxRL near the model that has done so
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

from offleash.errors import OffleashError
from offleash.records.rollout import Group, Rollout
from offleash.replies.reasoning import has_reasoning_block
from offleash.settings import TrainSettings, values_of

Examples = Literal["none", "bare answers", "the one right reply", "worked solutions", "good replies"]
"""Worked solutions end in a gold. Where there is no gold, only good replies show what the user wants."""

_MOST_STEPS, _WARM_START_STEPS, _KL_TO_THE_WARM_START = 2000, 40, 0.05
_MOST_HELD_OUT = 128
_ENOUGH_SUCCESSES, _SELDOM = 8, 0.15


@dataclass(frozen=True)
class Findings:
    """What the problems and the probe have shown. Without a probe, there are no `groups`."""

    problems: int
    """In the smallest source."""
    has_verifier: bool
    examples: Examples
    example_lengths: Sequence[int]
    prompt_tokens: float
    """On average, after the opening that all prompts share."""
    limit: int
    """The probe's length limit."""
    limit_is_open: bool
    """Neither the user nor the task has set one."""
    groups: Sequence[Group] = ()

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group]

    @property
    def successes(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.correct]

    @property
    def useful_share(self) -> float:
        """The share of the groups whose rewards differ."""
        return fmean(len({rollout.reward for rollout in group}) > 1 for group in self.groups)

    @property
    def reasons_its_way(self) -> bool:
        """Whether the model is often right by reasoning, which imitating bare answers would train away."""
        if len(self.successes) <= len(self.rollouts) / 2:
            return any(has_reasoning_block(each.text, each.in_reasoning) for each in self.successes)
        return median(each.length for each in self.successes) > 32 + 4 * median(self.example_lengths or [0])


class Choice(NamedTuple):
    settings: dict[str, Any]
    reason: str


def needs_more_samples(found: Findings, given: TrainSettings) -> bool:
    """Return whether the choice rests on how often the model succeeds, and the probe cannot tell that yet."""
    if found.examples != "worked solutions" and _imitates(_decided([_method(found, given)], found, given)):
        return False
    return len(found.groups) < 32 or (found.has_verifier and len(found.successes) < _ENOUGH_SUCCESSES)


def choose(found: Findings, given: TrainSettings) -> list[Choice]:
    """Return the choices. Whatever the user has `given` ranks above them."""
    choices = [
        _method(found, given),
        Choice({"lr": "auto"}, "The rate follows how far each step moves the model."),
    ]
    if choices[0].settings["recipe"] == "sft":
        choices.append(Choice({"average_weights": True}, "That evens out the noise of the last steps."))
    choices += _batch(found, given, _decided(choices, found, given))
    return [*choices, *_ending(found, given, _decided(choices, found, given))]


def tokens_in_a_step(found: Findings, decided: Mapping[str, Any]) -> float:
    """Count the tokens that a step samples, and those that it trains on."""
    replies, passes = (1, 1) if decided["recipe"] == "sft" else (decided["group_size"], 2)
    return float(
        passes * decided["prompts_per_step"] * (found.prompt_tokens + replies * _reply_tokens(found, decided))
    )


def _decided(choices: Sequence[Choice], found: Findings, given: TrainSettings) -> dict[str, Any]:
    chosen = {name: value for choice in choices for name, value in choice.settings.items()}
    own = {name: value for name, value in values_of(given.layer()).items() if name != "recipe"}
    return dict(given) | {"max_new_tokens": found.limit} | chosen | own


def _imitates(decided: Mapping[str, Any]) -> bool:
    return bool(decided["recipe"] == "sft" or decided["sft_steps"])


def _reply_tokens(found: Findings, decided: Mapping[str, Any]) -> float:
    lengths = found.example_lengths if _imitates(decided) else [len(each.ids) for each in found.rollouts]
    return fmean(min(each, decided["max_new_tokens"]) for each in lengths or [found.limit])


def _method(found: Findings, given: TrainSettings) -> Choice:
    if not (found.has_verifier or given.reward):
        if found.examples == "none":
            raise OffleashError(
                "The problems have no answers and no replies to imitate. Name their column with --answer-column "
                "or --demonstration-column, or give a --verifier or a --reward."
            )
        return Choice({"recipe": "sft"}, "There are replies to imitate, and nothing to grade by.")
    asks_for_rl = (
        given.reward or given.kl_in_reward or given.sft_steps or given.hints or given.adaptive_sampling
    )
    if found.examples == "the one right reply" and not (asks_for_rl or found.reasons_its_way):
        return Choice({"recipe": "sft"}, "Each problem has one right reply, so imitation is quickest.")
    is_plain = given.verifier_weight == 1 and given.multi_objective_aggregation == "sum-then-normalize"
    recipe = "maxrl" if found.has_verifier and is_plain else "dapo-loss"
    if (warm_steps := min(_WARM_START_STEPS, _steps(found, given) // 3)) and not found.reasons_its_way:
        warm = {"recipe": recipe, "sft_steps": warm_steps}
        if found.examples == "good replies":
            return Choice(
                warm | {"kl_in_reward": _KL_TO_THE_WARM_START},
                "The examples show what a good reply is like, and RL makes it right without straying from that.",
            )
        # A model that often succeeds in its own words loses accuracy by imitating other people's.
        if found.examples == "worked solutions" and len(found.successes) <= _SELDOM * len(found.rollouts):
            return Choice(warm, "The worked solutions give RL some successes to start from.")
    judge = "the verifier" if found.has_verifier else "the reward"
    return Choice({"recipe": recipe}, f"Only {judge} knows a good reply, so the model must find its own.")


def _steps(found: Findings, given: TrainSettings) -> int:
    if given.epochs:
        return int(given.epochs * found.problems / given.prompts_per_step)
    return given.steps if "steps" in given.layer() or given.no_eval else _MOST_STEPS


def _batch(found: Findings, given: TrainSettings, decided: Mapping[str, Any]) -> Iterator[Choice]:
    if not _imitates(decided):
        _check_there_is_a_signal(found, given)
    if found.limit_is_open and (longest := _longest_good_reply(found, decided)):
        spare = 0.1 if decided["sft_steps"] else 0.25  # RL would use spare room to ramble.
        limit = min(8 * math.ceil(((1 + spare) * longest + 2) / 8), found.limit)
        yield Choice({"max_new_tokens": limit}, f"19 in 20 good replies have at most {longest:,} tokens.")
    if found.groups and not _imitates(decided):
        size = 8 if found.useful_share >= 0.5 else 16 if found.useful_share >= 0.15 else 32
        yield Choice(
            {"group_size": size}, f"{found.useful_share:.0%} of the groups of 8 would teach something."
        )
    if decided["recipe"] == "sft":
        yield Choice({"prompts_per_step": 16}, "A step of imitation is cheap.")
    elif decided["kl_in_reward"] and _imitates(decided):
        yield Choice({"group_size": 4}, "With a KL in the reward every group teaches, so small ones will do.")
    elif not _imitates(decided) and _reply_tokens(found, decided) > 64:
        yield Choice(
            {"prompts_per_step": 4}, "With replies of this length, smaller steps teach more in a minute."
        )


def _check_there_is_a_signal(found: Findings, given: TrainSettings) -> None:
    if not found.groups or found.successes or found.useful_share or given.hints:
        return
    tried = f"{len(found.rollouts):,} replies to {len(found.groups):,} problems"
    if not found.has_verifier:
        raise OffleashError(
            f"Among {tried}, the rewards never differed within a problem. Give a finer --reward."
        )
    remedies = ["a column of worked solutions to imitate", "some easier problems", "a larger model"]
    if fmean(each.truncated for each in found.rollouts) > 0.3:
        remedies.insert(0, f"a --max-new-tokens above {found.limit:,}, at which many were cut off")
    if fmean(each.extracted is None and not each.truncated for each in found.rollouts) > 0.3:
        remedies.insert(0, "an --instruction that says how to give the answer")
    raise OffleashError(
        f"None of {tried} was right, so RL has nothing to learn from, and there are no good replies to imitate. "
        f"What would help: {'; '.join(remedies)}. To train anyway, name a recipe such as maxrl."
    )


def _longest_good_reply(found: Findings, decided: Mapping[str, Any]) -> int:
    """Return the tokens that 95% of the good replies fit: the examples, the model's successes, or all its replies."""
    own = [len(each.ids) for each in found.successes if len(found.successes) >= _ENOUGH_SUCCESSES]
    if decided["recipe"] == "sft":
        # Room for the model's own replies costs little, and keeps its first evaluation fair.
        kinds = [found.example_lengths, own]
    elif decided["sft_steps"]:
        kinds = [found.example_lengths]
    else:
        kinds = [own or [len(each.ids) for each in found.rollouts]]
    return max((sorted(each)[math.ceil(0.95 * len(each)) - 1] for each in kinds if each), default=0)


def _ending(found: Findings, given: TrainSettings, decided: Mapping[str, Any]) -> Iterator[Choice]:
    is_sft = decided["recipe"] == "sft"
    if given.no_eval or not (found.has_verifier or given.reward) or given.eval_temperature == 0:
        if is_sft:
            yield Choice({"epochs": 2}, "No evaluation can say when to stop.")
        return
    count = _MOST_HELD_OUT if given.task else max(1, min(_MOST_HELD_OUT, found.problems // 5))
    samples = 2 if is_sft else 4  # Only RL can cost coverage, which takes more samples to see.
    held_out = {"eval_samples": samples, "eval_greedy": found.has_verifier}
    yield Choice(
        held_out | ({} if given.eval_data else {"eval_limit": count}),
        "Many problems with few samples each tell most about accuracy.",
    )
    if is_sft:  # Only a second pass over the problems can overfit.
        every = (found.problems - count) / decided["prompts_per_step"]
    else:  # This gives evaluations about a tenth of the run.
        evaluated = count * (found.prompt_tokens + samples * _reply_tokens(found, decided))
        every = 12 * evaluated / tokens_in_a_step(found, decided)
    every = min(max(10 * round(every / 10), 20), 200 if is_sft else 100)
    yield Choice(
        {"steps": _MOST_STEPS, "eval_every": every, "early_stopping_patience": 3},
        "The run keeps its best step, and ends when its evaluations stop improving.",
    )
