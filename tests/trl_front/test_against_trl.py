"""TRL's own trainer is given the completions that ours sampled, and must then do what ours did."""

import os
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import fields

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import TrainerCallback

from offleash.trl import GRPOConfig, GRPOTrainer
from offleash.trl.config import _UNUSED

pytestmark = pytest.mark.slow

ROWS = [
    {
        "prompt": [{"role": "user", "content": f"{n % 5}+1"}],
        "worth": n + 1,
        "system": "Unseen",
        "context": "Unseen",
    }
    for n in range(7)
]
SMALL = {
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_generations": 4,
    "max_completion_length": 12,
    "max_steps": 4,
    "learning_rate": 2e-3,
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_strategy": "no",
}
# Each generation batch has four optimiser steps, so that the clip acts.
OFF_POLICY = {"steps_per_generation": 4, "num_iterations": 2, "max_steps": 8, "lr_scheduler_type": "constant"}


@pytest.fixture(scope="module")
def trl():
    try:
        import trl
    except ImportError:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs trl, which the dev extra has")
    return trl


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A model that ends about half of its completions in time."""
    model, folder = tiny.model("phi"), tmp_path_factory.mktemp("talker")
    model.lm_head.bias.data[tiny.END] = 1.2
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def letters(completions, worth, **_):
    return [
        sum(map(ord, text_of(each))) % 11 * scale / 10 for each, scale in zip(completions, worth, strict=True)
    ]


def sometimes(completion_ids, **_):
    return [None if sum(ids) % 3 == 0 else sum(ids) % 7 for ids in completion_ids]


def seldom(completion_ids, **_):
    return [None if sum(ids) % 6 in (0, 1) else len(ids) for ids in completion_ids]


@contextmanager
def recording():
    """Each optimiser step's learning rate, and its gradient by the identity of the weights."""
    steps = []

    def record(optimiser, *_):
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        steps.append((optimiser.param_groups[0]["lr"], {id(each): each.grad.clone() for each in weights}))

    with register_optimizer_step_pre_hook(record):
        yield steps


def both(trl, monkeypatch, tmp_path, model, settings, rows=ROWS, functions=(letters,), **arguments):
    """Return each trainer, with the learning rate and the whole gradient of each of its optimiser steps."""
    shared = {"model": model, "reward_funcs": list(functions), "train_dataset": Dataset.from_list(rows)}
    made = lambda: {name: make() for name, make in arguments.items()}  # noqa: E731
    ours = GRPOTrainer(args=GRPOConfig(str(tmp_path / "ours"), **SMALL | settings), **shared, **made())
    collect, our_weights = ours._collect, {}
    ours._collect = lambda step: (our_weights.update(step.models.policy.trained), collect(step))[1]
    with recording() as our_steps:
        ours.train()

    batches = defaultdict(list)
    for row in tiny.rows(tmp_path / "ours/run-1/rollouts.jsonl"):
        batches[row["step"]].append(row)
    waiting, current = iter(batches.values()), []

    def generate(prompt_ids, *_, **__):
        current[:] = next(waiting)
        assert prompt_ids == [row["prompt_ids"] for row in current]
        return [row["turns"][0]["ids"] for row in current], None, None

    def shuffle(batch):
        order = sorted(range(len(current)), key=lambda place: current[place]["terms"][0]["order"])
        return trl.trainer.grpo_trainer.permute_sequence_dict(batch, torch.tensor(order))

    theirs = trl.GRPOTrainer(
        args=trl.GRPOConfig(str(tmp_path / "theirs"), **SMALL | settings), **shared, **made()
    )
    monkeypatch.setattr(theirs, "_generate_single_turn", generate)
    monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", shuffle)
    with recording() as their_steps:
        theirs.train()

    def flat(steps, weights):
        return [
            (lr, torch.cat([found[id(weights[name])].flatten() for name in our_weights]))
            for lr, found in steps
        ]

    their_weights = {name: each for name, each in theirs.model.named_parameters() if each.requires_grad}
    assert their_weights.keys() == our_weights.keys() and next(waiting, None) is None
    return ours, flat(our_steps, our_weights), theirs, flat(their_steps, their_weights)


def assert_same_steps(ours, theirs):
    assert [lr for lr, _ in ours] == pytest.approx([lr for lr, _ in theirs])
    gaps = [((a - b).norm() / b.norm()).item() for (_, a), (_, b) in zip(ours, theirs, strict=True)]
    print(f"Relative gap in the gradient: {gaps[0]:.1e} at first, {max(gaps):.1e} at most")
    assert gaps[0] < 1e-5 and max(gaps) < 1e-3


LOSSES = ["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "luspo"]


@pytest.mark.parametrize("loss_type", LOSSES)
def test_each_loss_has_trls_gradient(trl, monkeypatch, tmp_path, talker, loss_type):
    _, ours, _, theirs = both(trl, monkeypatch, tmp_path, talker, {"loss_type": loss_type})
    assert_same_steps(ours, theirs)


@pytest.mark.parametrize("loss_type", LOSSES)
def test_so_it_has_with_clips_a_kl_and_masks(trl, monkeypatch, tmp_path, talker, loss_type):
    settings = {"loss_type": loss_type, "beta": 0.3, "mask_truncated_completions": True, "temperature": 0.8}
    settings |= {"epsilon": 0.1, "epsilon_high": 1.1 if loss_type == "cispo" else 0.15}
    _, ours, trainer, theirs = both(trl, monkeypatch, tmp_path, talker, OFF_POLICY | settings)
    assert_same_steps(ours, theirs)
    logs = trainer.state.log_history
    assert max(row.get("clip_ratio/region_mean", row.get("cispo_clip_ratio", 0)) for row in logs) > 0.05
    assert 0.1 < logs[0]["completions/clipped_ratio"] < 0.9


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_rewards": "batch"},
        {"scale_rewards": False, "reward_weights": [0.5, -2.0]},
        {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [0.5, 2.0]},
        {"beta": 0.5, "use_bias_correction_kl": False, "lr_scheduler_type": "cosine", "adam_beta2": 0.9},
        {"max_steps": -1, "num_train_epochs": 1.5, "shuffle_dataset": False, "max_grad_norm": 0.1},
        OFF_POLICY
        | {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.02, "beta": 0.1},
        OFF_POLICY
        | {"steps_per_generation": None, "generation_batch_size": 24, "max_steps": -1, "num_train_epochs": 2},
    ],
    ids=["batch", "unscaled", "each", "plain KL", "epochs", "gspo", "generation batch"],
)
def test_other_settings_and_missing_rewards_act_as_in_trl(trl, monkeypatch, tmp_path, talker, settings):
    _, ours, _, theirs = both(trl, monkeypatch, tmp_path, talker, settings, functions=(sometimes, seldom))
    assert_same_steps(ours, theirs)


@pytest.mark.parametrize("lora", [{}, {"use_rslora": True, "use_dora": True, "target_modules": "all-linear"}])
def test_an_adapter_on_text_prompts_ends_as_trls_does(trl, monkeypatch, tmp_path, model_folder, lora):
    rows = [row | {"prompt": row["prompt"][0]["content"]} for row in ROWS]
    settings, config = (
        {"beta": 0.1, "weight_decay": 0.1},
        lambda: LoraConfig(r=2, task_type="CAUSAL_LM", **lora),
    )
    mine, ours, trainer, theirs = both(
        trl, monkeypatch, tmp_path, str(model_folder), settings, rows, peft_config=config
    )
    assert_same_steps(ours, theirs)
    torch.testing.assert_close(mine.model.state_dict(), trainer.model.state_dict(), atol=2e-5, rtol=0)


def test_a_tokenizers_response_template_parses_the_completions(trl, monkeypatch, tmp_path, talker):
    seen = []

    def tokenizer():
        made = tiny.tokenizer()
        parts = {
            "reasoning_content": {"open_pattern": "[a-f]", "close_pattern": "[g-z]"},
            "content": {"close": "<end>"},
        }
        made.response_template = {
            "defaults": {"role": "assistant"},
            "start_anchor": "<turn>a:",
            "fields": parts,
        }
        return made

    def keep(completions, **columns):
        seen.append(completions)
        return letters(completions, **columns)

    both(trl, monkeypatch, tmp_path, talker, {}, functions=[keep], processing_class=tokenizer)
    assert seen[:4] == seen[4:] and any("reasoning_content" in each[0] for batch in seen for each in batch)


class Listener(TrainerCallback):
    def __init__(self):
        self.events = []
        for event in ("init_end", "train_begin", "epoch_begin", "step_begin", "step_end", "log", "save"):
            self.listen(event)
        self.listen("epoch_end")
        self.listen("train_end")

    def listen(self, event):
        def note(args, state, control, **_):
            self.events.append((event, state.global_step, round(state.epoch, 6), state.max_steps))

        setattr(self, f"on_{event}", note)


def test_events_and_logs_are_trls(trl, monkeypatch, tmp_path, talker):
    settings = {"max_steps": 5, "logging_steps": 2, "save_strategy": "steps", "save_steps": 4}
    ours, _, theirs, _ = both(
        trl,
        monkeypatch,
        tmp_path,
        talker,
        settings,
        functions=(letters, sometimes),
        callbacks=lambda: [Listener()],
    )
    events = [
        next(each.events for each in trainer.callback_handler.callbacks if isinstance(each, Listener))
        for trainer in (ours, theirs)
    ]
    assert events[0] == events[1]
    names = ["step", "epoch", "loss", "grad_norm", "learning_rate", "num_tokens", "reward", "reward_std"]
    names += ["rewards/sometimes/mean", "completions/mean_length", "completions/clipped_ratio"]
    for mine, other in zip(ours.state.log_history[:2], theirs.state.log_history[:2], strict=True):
        assert [mine[name] for name in names] == pytest.approx([other[name] for name in names], rel=1e-3)


def test_the_settings_and_their_defaults_are_trls(trl):
    ours, theirs = GRPOConfig(use_cpu=True), trl.GRPOConfig(use_cpu=True)
    names = {each.name for each in fields(theirs)}
    assert {each.name for each in fields(ours)} == names
    differing = {name for name in names - set(_UNUSED) if getattr(ours, name) != getattr(theirs, name)}
    assert differing == {
        "bf16",
        "activation_checkpointing",
        "gradient_checkpointing",
        "remove_unused_columns",
    }
