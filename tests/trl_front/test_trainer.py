import socket
import subprocess
import sys

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, PromptTuningConfig
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, HfArgumentParser, TrainerCallback

from offleash import OffleashError
from offleash.trl import GRPOConfig, GRPOTrainer

ROWS = [{"prompt": f"{n}+1", "answer": str(n + 1)} for n in range(6)]
CHATS = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
SMALL = {
    "use_cpu": True,
    "num_generations": 4,
    "max_completion_length": 6,
    "max_steps": 4,
    "learning_rate": 1e-2,
}


def codes(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.fixture
def make(model_folder, tmp_path):
    def trainer(settings=None, **arguments):
        args = GRPOConfig(
            **{"output_dir": str(tmp_path / "out"), "logging_steps": 1, **SMALL, **(settings or {})}
        )
        usual = {"model": str(model_folder), "reward_funcs": codes, "train_dataset": ROWS, "args": args}
        return GRPOTrainer(**usual | arguments)

    return trainer


def weights(model):
    return {name: each.detach().clone() for name, each in model.named_parameters()}


def assert_same(model, other):
    torch.testing.assert_close(weights(model), weights(other), atol=0, rtol=0)


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, model, **_):
        self.seen = weights(model)
        assert model.generate(torch.tensor([[5]]), max_new_tokens=2).shape[1] > 1
        if state.global_step == self.step:
            control.should_training_stop = True


def test_a_loaded_model_is_trained_in_place_and_saved(make, tmp_path):
    model = tiny.model().bfloat16()
    before = weights(model)
    trainer = make(model=model, processing_class=tiny.tokenizer())
    assert trainer.train().global_step == 4 and trainer.model is model
    assert not any(torch.equal(each, before[name].float()) for name, each in weights(model).items())
    trainer.save_model()
    for folder in ("out", "out/run-1/model"):
        assert_same(model, AutoModelForCausalLM.from_pretrained(tmp_path / folder))


def test_an_adapter_is_saved_as_one(make, model_folder, tmp_path):
    trainer = make({"disable_dropout": True}, peft_config=LoraConfig(r=2, lora_dropout=0.1))
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    saved = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model_folder), tmp_path / "adapter"
    )
    assert_same(saved, trainer.model)
    assert all(each.any() for name, each in weights(saved).items() if "lora_B" in name)


@pytest.mark.parametrize("lora", [False, True])
def test_a_stopped_run_resumes_to_the_unbroken_result(make, tmp_path, lora):
    def trainer(**more):
        return make(peft_config=LoraConfig(r=2) if lora else None, **more)

    unbroken, stop = trainer(), StopAt(2)
    unbroken.train()
    stopped = trainer(callbacks=[stop])
    assert stopped.train().global_step == 2
    torch.testing.assert_close(stop.seen, weights(stopped.model), atol=0, rtol=0)
    resumed = trainer()
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(resumed.model), weights(unbroken.model), atol=1e-6, rtol=0)
    rewards = [
        [row["reward"] for row in each.state.log_history if "reward" in row] for each in (resumed, unbroken)
    ]
    assert rewards[0] == rewards[1] and len(rewards[0]) == 4
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["run-1", "run-2"]


def test_a_failure_leaves_the_model_with_the_finished_steps(make):
    def fails(trainer_state, **columns):
        return codes(**columns) if trainer_state.global_step < 2 else 1 / 0

    broken, stopped = make(reward_funcs=fails), make(callbacks=[StopAt(2)])
    with pytest.raises(OffleashError, match="fails raised ZeroDivisionError"):
        broken.train()
    stopped.train()
    assert_same(broken.model, stopped.model)


def test_every_row_is_drawn_and_only_its_prompt_is_shown(make, tmp_path):
    others = {"system": "S", "passage": "P", "choices": ["x", "y"], "answer": "A", "row": "own"}
    rows, seen = [{"prompt": "same", "number": n, **others} for n in range(4)], []

    async def record(number, row, prompts, completions, **_):
        seen.extend(zip(number, row, prompts, strict=True))
        return [0.25] * len(completions)

    functions = [
        record,
        lambda completions, **_: [1] * len(completions),
        lambda prompts, **_: [2] * len(prompts),
    ]
    trainer = make({"max_steps": -1, "num_train_epochs": 1}, train_dataset=rows, reward_funcs=functions)
    trainer.train()
    assert sorted(seen) == [(n, "own", "same") for n in range(4) for _ in range(4)]
    shown = {tuple(row["prompt_ids"]) for row in tiny.rows(tmp_path / "out/run-1/rollouts.jsonl")}
    assert shown == {tuple(tiny.tokenizer().encode("same"))}
    logs = trainer.state.log_history[0]
    assert (logs["reward"], logs["rewards/<lambda>/mean"], logs["rewards/<lambda>_3/mean"]) == (3.25, 1, 2)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"lr_scheduler_type": "constant", "warmup_steps": 2}, [1, 1, 1, 1]),
        ({"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 0.5}, [0.5, 1, 1, 1]),
        ({"num_iterations": 2}, [1, 1, 0.5, 0.5]),
    ],
)
def test_the_learning_rate(make, settings, factors):
    trainer = make(settings)
    trainer.train()
    assert [row["learning_rate"] * 100 for row in trainer.state.log_history[:-1]] == pytest.approx(factors)


def test_evaluations_reach_transformers_early_stopping(make):
    def falls(completions, trainer_state, answer, **_):
        return [-trainer_state.global_step * int(each) for each in answer]

    settings = {
        "max_steps": 10,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "metric_for_best_model": "a_reward",
    }
    sets = {
        "a": [{"prompt": "9+9", "answer": "1"}],
        "b": Dataset.from_list([{"prompt": "8+8", "answer": "3"}]),
    }
    trainer = make(settings, reward_funcs=falls, eval_dataset=sets, callbacks=[EarlyStoppingCallback(2)])
    trainer.train()
    logs = [row for row in trainer.state.log_history if "eval_a_reward" in row]
    assert [(row["step"], row["eval_a_reward"], row["eval_b_reward"]) for row in logs] == [
        (step, -step, -3 * step) for step in (2, 4, 6)
    ]
    assert (trainer.state.global_step, trainer.state.best_metric) == (6, -2)


def test_rows_of_the_evaluation_are_not_trained_on(make, tmp_path):
    trainer = make({"eval_strategy": "epoch", "eval_on_start": True}, eval_dataset=ROWS[:2])
    trainer.train()
    assert [row["step"] for row in trainer.state.log_history if "eval_reward" in row] == [0, 3, 4]
    drawn = {row["prompt"] for row in tiny.rows(tmp_path / "out/run-1/rollouts.jsonl")}
    assert drawn == {row["prompt"] for row in ROWS[2:]}


def test_tools_are_called_and_their_results_reach_the_rewards(make, monkeypatch):
    from offleash.environments import tools
    from offleash.replies.tool_calls import calls_in

    call = '<tool_call>{"name": "double", "arguments": {"number": 21}}</tool_call>'
    monkeypatch.setattr(tools, "calls_in", lambda reply: calls_in(call))  # A random model makes no call.
    model, results = tiny.model("phi"), []
    model.lm_head.bias.data[tiny.TURN] = 6

    def double(number: int) -> int:
        """Doubles a number."""
        return 2 * number

    def reward(completions, **columns):
        results.extend([turn["content"] for turn in each if turn["role"] == "tool"] for each in completions)
        return codes(**columns)

    settings = {"max_steps": 1, "max_completion_length": 200, "max_tool_calling_iterations": 2}
    arguments = {"model": model, "processing_class": tiny.tokenizer(), "train_dataset": CHATS}
    make(settings, reward_funcs=reward, tools=[double], **arguments).train()
    assert len(results) == 8 and all(
        len(each) == 2 and all("42" in text for text in each) for each in results
    )


def test_a_command_line_parses_and_logging_settings_are_accepted(make, tmp_path):
    line = f"--output_dir {tmp_path} --use_cpu --max_steps 1 --max_completion_length 4 --log_unique_prompts"
    line += " --vllm_mode server --log_completions --report_to tensorboard --run_name r --dataloader_num_workers 2"
    [args] = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(
        [*line.split(), "--chat_template_kwargs", '{"enable_thinking": true, "unknown": 1}']
    )
    make(args=args, train_dataset=CHATS).train()
    assert list(tmp_path.rglob("events.out.tfevents.*"))
    assert tiny.VOCABULARY[tiny.rows(tmp_path / "run-1/rollouts.jsonl")[0]["prompt_ids"][-1]] == "<think>"


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.9},
        {"loss_type": "vespo"},
        {"use_vllm": True},
        {"entropy_coef": 0.1},
        {"adam_beta1": 0.8},
        {"optim": "adamw_8bit"},
        {"lr_scheduler_type": "polynomial"},
        {"push_to_hub": True},
        {"neftune_noise_alpha": 5},
        {"router_aux_loss_coef": 0.1},
        {"num_generations": 3},
        {"reward_weights": [1, 2]},
        {"generation_batch_size": 12},
        {"per_device_train_batch_size": 64},
        {"max_steps": 3, "num_iterations": 2},
        {"steps_per_generation": 1, "gradient_accumulation_steps": 2},
        {"importance_sampling_level": "sequence", "loss_type": "cispo"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(make, tmp_path, settings):
    with pytest.raises(OffleashError, match=next(iter(settings))):
        make(settings).train()
    assert not (tmp_path / "out").exists()


class Meddler(TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        raise AssertionError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rollout_func": print}, "rollout_func"),
        ({"optimizers": (object(), None)}, "optimizers"),
        ({"reward_funcs": "org/reward-model"}, "reward model"),
        ({"callbacks": [Meddler]}, "on_pre_optimizer_step"),
        ({"callbacks": [print]}, "no TrainerCallback"),
        ({"peft_config": LoraConfig(lora_dropout=0.05)}, "lora_dropout"),
        ({"peft_config": PromptTuningConfig()}, "LoraConfig"),
        ({"train_dataset": [{"question": "?"}]}, "row 1 has no `prompt`"),
        ({"train_dataset": iter(ROWS)}, "stream"),
        ({"train_dataset": ROWS + CHATS}, "Make them messages"),
        ({"train_dataset": [{"prompt": "?", "image": "cat.png"}]}, "images"),
    ],
)
def test_so_is_an_argument(make, tmp_path, arguments, message):
    with pytest.raises(OffleashError, match=message):
        make(**arguments).train()
    assert not (tmp_path / "out").exists()


def test_so_is_what_a_script_changes_afterwards(make, model_folder):
    class OwnLoss(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            raise AssertionError

    with pytest.raises(OffleashError, match="_compute_loss"):
        OwnLoss(str(model_folder), codes)
    with pytest.raises(OffleashError, match="frozen"):
        make(model=tiny.model().requires_grad_(False), processing_class=tiny.tokenizer())
    trainer = make()
    with pytest.raises(OffleashError, match="no run to resume"):
        trainer.train(resume_from_checkpoint=True)
    trainer.args.top_k = 5
    with pytest.raises(OffleashError, match="top_k=5"):
        trainer.train()


@pytest.mark.slow
def test_two_processes_double_the_batch_and_both_get_the_model(model_folder, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, sys, torch
from offleash.trl import GRPOConfig, GRPOTrainer

reward = lambda completion_ids, **_: [sum(ids) % 7 for ids in completion_ids]
trainer = GRPOTrainer({str(model_folder)!r}, reward, GRPOConfig("out", **{SMALL!r}), {ROWS!r})
assert trainer.train().global_step == 4 and "trl" not in sys.modules
torch.save(trainer.model.state_dict(), "rank-" + os.environ["RANK"])
""")
    with socket.create_server(("127.0.0.1", 0)) as free:
        here = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free.getsockname()[1]}".split()
    command = [sys.executable, "-m", "torch.distributed.run", *here, "script.py"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert len(tiny.rows(tmp_path / "out/run-1/rollouts.jsonl")) == 4 * 16
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "out/run-1/model")
    for rank in range(2):
        torch.testing.assert_close(
            trained.state_dict(), torch.load(tmp_path / f"rank-{rank}"), atol=0, rtol=0
        )
