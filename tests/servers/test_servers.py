"""These tests train and evaluate through stand-ins for vLLM, and cover what can go wrong with a server."""

import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack

import pytest
import tiny
from anyio.from_thread import start_blocking_portal
from resuming import checkpoint_steps, contents, on_call
from standin import StandIn, error

import offleash
from offleash import OffleashError
from offleash.engine.learner import Learner
from offleash.servers import client
from offleash.servers.pool import ServerPool

GAP = "sampling/sampling_logp_difference/max"
SAMPLING = "/v1/completions"
BOTH_WAYS = pytest.mark.parametrize("lora_rank", [0, 2], ids=["all weights", "lora"])


@pytest.fixture
def serve(model_folder, monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)
    with ExitStack() as stack:
        yield lambda model=model_folder, **how: stack.enter_context(StandIn(model, **how))


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def options(options, server):
    return options | {"server": server.url, "prompts_per_step": 2, "max_new_tokens": 4, "eval_samples": 1}


def undisturbed(options, serve, recipe="grpo"):
    other = {"server": serve().url, "out": options["out"].with_name("undisturbed")}
    return contents(offleash.train(recipe, **options | other).run)


def from_step(number, server, interfere):
    """Return callbacks that make the server misbehave from that step on."""

    def callback(metrics):
        if metrics["step"] == number - 1:
            server.interfere = interfere

    return [callback]


@BOTH_WAYS
def test_every_server_samples_each_new_policy_and_inherits_no_setting(options, server, serve, lora_rank):
    servers = [server, serve()]
    options |= {"server": [server.url + "/v1/", servers[1].url.removeprefix("http://")], "temperature": 0.7}
    result = offleash.train("grpo", **options, lora_rank=lora_rank)
    assert all(row["optimiser_steps"] and row[GAP] < 1e-4 for row in result.metrics)
    first, second = (Counter(body["cache_salt"] for body in each.bodies(SAMPLING)) for each in servers)
    assert list(first) == list(second) and len(first) == 5  # The trial weights come first.
    for each in servers:
        loads = [body["lora_name"] for body in each.bodies("/v1/load_lora_adapter")]
        assert (loads, len(each.bodies("/collective_rpc"))) == ((list(first), 0) if lora_rank else ([], 5))
        assert not each.adapters
    assert not list(result.run.glob(".handover*"))
    row = tiny.rows(result.run / "rollouts.jsonl")[0]
    assert row["prompt_ids"] in [body["prompt"] for body in server.bodies(SAMPLING)]
    assert row["entropy"] == pytest.approx(-sum(row["turns"][0]["logprobs"]) / row["tokens"])


def test_a_server_gets_as_many_requests_at_once_as_it_takes():
    with start_blocking_portal() as portal:
        assert [ServerPool(portal, ["a", "b"], most).capacity for most in (0, 1500)] == [2048, 3000]


def test_requests_go_to_the_least_busy_server(options, server, serve):
    servers, all_asked = [server, serve()], threading.Barrier(8)

    def answer_once_all_are_asked(path, body):
        """A reply before the last request would make its server the less busy one."""
        if path == SAMPLING:
            all_asked.wait(60)

    for each in servers:
        each.interfere = answer_once_all_are_asked
    asked = {key: options[key] for key in ("model", "data", "max_new_tokens")} | {"samples": 2, "limit": 4}
    offleash.evaluate(
        **asked, server=[each.url for each in servers], out=options["out"].with_suffix(".jsonl")
    )
    assert [len(each.bodies(SAMPLING)) for each in servers] == [4, 4]


@pytest.mark.parametrize("recipe", tiny.TRAINING_RECIPES)
@pytest.mark.parametrize("overlap", [False, True])
def test_every_recipe_runs_on_a_server(options, recipe, overlap):
    rows = [{"prompt": f"{n}+1", "answer": "1", "completion": "=1"} for n in range(20)]
    stages = (
        {"steps": 8, "rounds": 1, "explorers": 2}
        if recipe == "expdis"
        else {"steps": 4 if recipe == "swift" else 2}
    )
    result = offleash.train(
        recipe,
        **options | stages | {"data": rows},
        **tiny.needs_of(recipe, options["model"]),
        overlap=overlap,
    )
    assert any(row["optimiser_steps"] for row in result.metrics)
    for before, row in zip([{}, *result.metrics], result.metrics, strict=False):
        # A stage's first step has other weights than the step before it, and must never be sampled ahead.
        if not overlap or before.get("stage") != row["stage"]:
            assert row.get(GAP, 0) < 1e-4


@pytest.mark.parametrize("overlap", [False, True])
def test_follow_ups_come_from_the_newest_weights_and_nothing_is_sampled_in_vain(options, server, overlap):
    options |= tiny.HINTED | {"adaptive_sampling": True, "group_size": 2, "no_eval": True, "steps": 4}
    result = offleash.train("maxrl", **options, overlap=overlap)
    rows = tiny.rows(result.run / "rollouts.jsonl")
    assert any("hint" in row for row in rows) and any(row["sample"] > 1 for row in rows)
    for row in rows:
        ahead = overlap and row["step"] > 1 and "follow_up" not in row
        assert row["policy_version"] == row["step"] - 1 - ahead
        assert sum(len(turn["ids"]) for turn in row["turns"]) <= options["max_new_tokens"]
    assert 0 < len(server.bodies(SAMPLING)) - len(rows) <= 4 * 5  # The trial and each version are probed.
    assert overlap or all(row.get(GAP, 0) < 1e-4 for row in result.metrics)


def test_overlap_samples_a_refills_first_draw_ahead_and_nothing_in_vain(options, server):
    options |= {"steps": 6, "overlap": True, "no_eval": True, "group_size": 2}
    rows = tiny.rows(offleash.train("dapo", **options).run / "rollouts.jsonl")
    ahead = [sum(row["step"] == step == row["policy_version"] + 2 for row in rows) for step in range(2, 7)]
    assert min(ahead) >= 2 * options["prompts_per_step"] and len(set(ahead)) > 1
    assert len(server.bodies(SAMPLING)) - len(rows) == 4 * 7  # The trial and each version are probed.


@BOTH_WAYS
def test_overlap_samples_while_the_step_before_trains_and_is_one_step_behind(options, server, lora_rank):
    options |= {"steps": 4, "lora_rank": lora_rank, "overlap": True, "eval_every": 2}
    updating, answered = threading.Event(), []

    def hold_back_the_second_step(path, body):
        # The first evaluation's 2, the two probes' 8 and the first step's 8 come before it.
        if path == SAMPLING and len(server.bodies(SAMPLING)) > 18:
            assert updating.wait(30)
            answered.append(body)

    def wait_for_its_answers():
        updating.set()
        deadline = time.monotonic() + 30
        while len(answered) < 8:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    server.interfere = hold_back_the_second_step
    with on_call(Learner, "step", 1, wait_for_its_answers):
        result = offleash.train("grpo", **options)
    rows = tiny.rows(result.run / "rollouts.jsonl")
    assert {(row["step"], row["policy_version"]) for row in rows} == {(1, 0), (2, 0), (3, 1), (4, 2)}
    assert [row[GAP] > 1e-3 for row in result.metrics] == [False, True, True, True]
    assert all(row["sampling/importance_sampling_ratio/max"] <= 2 for row in result.metrics)
    assert len(server.bodies(SAMPLING)) == 4 * 8 + 3 * 2 + 5 * 4, "steps, evaluations and probes, once each"


@BOTH_WAYS
def test_a_server_that_keeps_its_old_weights_stops_the_run(options, server, serve, lora_rank):
    def pretend(path, body):
        if path == "/v1/load_lora_adapter":
            server.adapters[body["lora_name"]] = next(iter(server.adapters.values()))
        return (200, {"results": [None]}) if path in ("/collective_rpc", "/v1/load_lora_adapter") else None

    options |= {"lora_rank": lora_rank, "lr": 0.05}
    with pytest.raises(OffleashError, match=r"not sampling from the weights being trained.*Restart it"):
        offleash.train("grpo", **options, callbacks=from_step(2, server, pretend))
    assert checkpoint_steps(options) == [1]
    server.interfere = lambda path, body: None
    assert contents(offleash.train("grpo", **options).run) == undisturbed(options, serve)


@pytest.mark.parametrize("missed", ["lm_head", "layers.1.mlp.down_proj", "model.norm", ""])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_reload_that_misses_weights_is_caught_before_any_training(options, server, missed, precision):
    def reload_partly(body):
        kept = {name: each for name, each in server.model.state_dict().items() if missed in name}
        reply = server.reload(body)
        server.model.load_state_dict(kept, strict=False)
        return reply

    server.routes["/collective_rpc"] = reload_partly
    with pytest.raises(OffleashError, match="after it was sent trial weights"):
        offleash.train("grpo", **options | {"lr": 1e-7}, precision=precision)
    assert not list(options["out"].glob("evals/*/*.jsonl"))


def test_an_adapter_that_the_server_loads_but_does_not_apply_is_caught(options, server):
    def load_in_vain(body):
        server.adapters[body["lora_name"]] = body["lora_path"], server.model
        return 200, "Success"

    server.routes["/v1/load_lora_adapter"] = load_in_vain
    with pytest.raises(OffleashError, match="after it was sent trial weights"):
        offleash.train("grpo", **options, lora_rank=2, max_logprob_gap=100)


def test_the_wrong_mode_is_named_even_where_the_gap_is_small(options, serve):
    options["server"] = serve(mode="raw_logprobs").url
    with pytest.raises(OffleashError, match=r"without the temperature.*--logprobs-mode processed_logprobs"):
        offleash.train("grpo", **options, temperature=0.97)
    assert offleash.train("grpo", **options).metrics[-1][GAP] < 1e-4, "at temperature 1 the modes agree"


def test_a_server_of_another_model_is_caught_before_anything_is_evaluated(options, serve, tmp_path):
    options["server"] = serve(tiny.save(tmp_path / "other", seed=1)).url
    with pytest.raises(OffleashError, match="not sampling from the weights being trained"):
        offleash.train("grpo", **options, lora_rank=2)
    assert not list(options["out"].glob("evals/*/*.jsonl"))


@BOTH_WAYS
@pytest.mark.parametrize("overlap", [False, True])
def test_a_server_that_restarts_gets_the_weights_again(options, server, serve, lora_rank, overlap, capsys):
    options |= {"lora_rank": lora_rank, "overlap": overlap}
    down, one_at_a_time = [], threading.Lock()

    def restart_midway(path, body):
        """It drops the requests of that step that it has, and the first two tries to reach it."""
        with one_at_a_time:
            if down.count("/v1/models") == 2 or len(server.bodies(SAMPLING)) <= 20:
                return None
            down.append(path)
            if down.count("/v1/models") == 2:
                server.restart()
            return "hang up"

    server.interfere = restart_midway
    result = offleash.train("grpo", **options)
    assert "Trying again" in capsys.readouterr().err
    assert contents(result.run) == undisturbed(options, serve)


def test_a_restart_between_two_calls_is_noticed_without_any_failure(options, server, serve):
    def restart(metrics):
        if metrics["step"] == 2:
            server.restart()

    options |= {"overlap": False, "eval_every": 1, "verifier": lambda completions: [0] * len(completions)}
    offleash.train("grpo", **options, callbacks=[restart])
    assert len(server.bodies("/collective_rpc")) == 3, (
        "after the trial, the unchanged weights were given twice"
    )


ABORTED = 200, {"choices": [{"finish_reason": "abort", "token_ids": [], "logprobs": None}]}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (lambda: "hang up", "disconnected"),
        (lambda: error(500, "InternalServerError", "EngineCore died"), "500 EngineCore died"),
        (lambda: (503, ""), "503 Service Unavailable"),
        (lambda: ABORTED, "ended a request with abort"),
        (lambda: time.sleep(3) or "hang up", "no reply came within --server-timeout"),
    ],
)
def test_retries_are_bounded_and_the_run_resumes(options, server, serve, reply, message):
    options |= {"server_retries": 1, "server_timeout": 2 if "timeout" in message else 60, "no_eval": True}
    failed = Counter()

    def fail(path, body):
        if path == SAMPLING:
            failed[body["seed"]] += 1
            return reply()
        return None

    with pytest.raises(OffleashError, match=f"failed 2 times in a row: .*{message}.*Repeat the command"):
        offleash.train("grpo", **options, callbacks=from_step(3, server, fail))
    assert max(failed.values()) == 2 and checkpoint_steps(options) == [2]
    options |= {"server": serve().url, "server_timeout": 60}
    assert contents(offleash.train("grpo", **options).run) == undisturbed(options, serve)


def test_ctrl_c_does_not_wait_for_a_silent_server(options, server):
    over, interrupted = threading.Event(), threading.Lock()

    def stay_silent(path, body):
        if path == SAMPLING:
            if interrupted.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert over.wait(100)

    with pytest.raises(KeyboardInterrupt):
        offleash.train("grpo", **options, callbacks=from_step(2, server, stay_silent))
    over.set()
    assert checkpoint_steps(options) == [1]


def answering(path, reply):
    return lambda asked, body: reply if asked == path else None


SHORT = 200, {"choices": [{"finish_reason": "stop", "token_ids": [9], "logprobs": {"token_logprobs": [-1]}}]}


@pytest.mark.parametrize(
    ("how", "interfere", "changes", "message"),
    [
        ({"dev_mode": False}, None, {}, "VLLM_SERVER_DEV_MODE=1, or train with --lora-rank"),
        ({"lora": False}, None, {"lora_rank": 2}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, --enable-lora"),
        ({"max_model_len": 5}, None, {}, "takes 5 tokens.*--max-model-len 14"),
        ({}, answering("/collective_rpc", error(500, "", "No such file")), {}, "No such file.*same path"),
        ({}, answering("/v1/models", (200, "<html>")), {}, "does not list its models as vLLM does"),
        ({}, answering("/v1/models", "hang up"), {}, "does not answer.*Check --server"),
        ({}, answering(SAMPLING, (200, {"choices": [{"finish_reason": "stop"}]})), {}, "gave no token ids"),
        ({}, answering(SAMPLING, SHORT), {}, "a stop token of its own"),
        ({}, None, {"temperature": 3}, r"refused a request: 400 temperature must be in \[0, 2\]"),
        ({}, None, {"server": "ftp://127.0.0.1"}, "--server cannot be"),
        ({}, None, {"server": "127.0.0.1:1,127.0.0.1:2"}, "with spaces between"),
        ({}, None, {"server": "http://me:secret@127.0.0.1:1"}, "may hold no password"),
        ({}, None, {"server": [], "overlap": True}, "--overlap needs"),
        ({}, None, {"vllm": True}, "Leave one out"),
    ],
)
def test_a_server_that_cannot_serve_is_named_with_the_remedy(
    options, serve, how, interfere, changes, message
):
    server = serve(**how)
    server.interfere = interfere or server.interfere
    with pytest.raises(OffleashError, match=message):
        offleash.train("grpo", **options | {"server": server.url} | changes)


def test_lora_needs_no_development_mode_and_a_key_is_never_written(options, serve, monkeypatch):
    server = serve(dev_mode=False)
    server.key, options["server"] = "open-sesame", server.url
    with pytest.raises(OffleashError, match=r"wants a key\. Put it in VLLM_API_KEY"):
        offleash.train("grpo", **options, lora_rank=2)
    monkeypatch.setenv("VLLM_API_KEY", f"“{server.key}”")
    with pytest.raises(OffleashError, match="VLLM_API_KEY holds a character"):
        offleash.train("grpo", **options, lora_rank=2)
    monkeypatch.setenv("VLLM_API_KEY", f"{server.key}\n")
    run = offleash.train("grpo", **options, lora_rank=2).run
    assert not any(b"open-sesame" in file.read_bytes() for file in run.rglob("*") if file.is_file())


def test_eval_samples_the_model_that_it_names_and_no_other(options, server, tmp_path):
    """After a training run the server holds that run's weights, under the base's name."""
    asked = {key: options[key] for key in ("data", "server", "max_new_tokens")} | {"samples": 2, "limit": 4}

    def completions(model, name, **more):
        result = offleash.evaluate(model=model, out=tmp_path / f"{name}.jsonl", **asked | more)
        return [row["completion"] for row in tiny.rows(result.out)]

    before = completions(options["model"], "before")
    assert len({body["seed"] for body in server.bodies(SAMPLING)}) == len(before) == 8
    adapter = offleash.train("grpo", **options | {"out": tmp_path / "lora", "lr": 0.1}, lora_rank=2).run
    whole = offleash.train("grpo", **options | {"lr": 0.1}).run
    assert completions(options["model"], "after") == before
    assert completions(options["model"], "after", samples=3)[:8] == before
    greedy = completions(adapter, "served", top_k=1)
    assert (
        greedy
        == completions(adapter, "local", top_k=1, server=[])
        != completions(options["model"], "b", top_k=1)
    )
    assert tiny.rows(tmp_path / "served.jsonl")[0]["entropy"] is None and not server.adapters
    with pytest.raises(OffleashError, match=f"serves {options['model']}, not {whole / 'model'}"):
        completions(whole, "whole")
    with pytest.raises(OffleashError, match="another --model or sampler"):
        completions(adapter, "before")


def test_evals_seeds_follow_the_weights_and_not_where_or_when_they_were_saved(options, serve, tmp_path):
    def seeds(name, **model):
        server = serve(folder := tiny.save(tmp_path / name, **model))
        asked = {"data": options["data"], "samples": 2, "limit": 2, "max_new_tokens": 1}
        offleash.evaluate(**asked, model=folder, server=server.url, out=folder.with_suffix(".jsonl"))
        return {body["seed"] for body in server.bodies(SAMPLING)}

    first = seeds("first")
    assert len(first) == 4 and seeds("copy") == first and not seeds("other", seed=1) & first


def test_a_run_that_sampled_by_itself_goes_on_with_a_server(options, capsys):
    offleash.train("grpo", **options | {"server": [], "steps": 1})
    assert len(offleash.train("grpo", **options).metrics) == 3
    assert "began: --server. It will differ in its random draws" in capsys.readouterr().err
