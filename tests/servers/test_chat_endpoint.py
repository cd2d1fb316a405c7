import signal
import threading
import time
from contextlib import closing
from email.utils import formatdate
from itertools import count

import pytest
import tiny
from chat_server import adding, chat_server, completion, total

import offleash
from offleash import OffleashError
from offleash.assistants.base import Choice, Endpoint
from offleash.servers import chat_client


@pytest.fixture
def evaluate(problems_file, tmp_path, monkeypatch):
    monkeypatch.setattr(chat_client, "FIRST_PAUSE", 0.001)
    for variable in (chat_client.KEY, "VLLM_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    asked = {"model": "adder", "data": problems_file, "limit": 4, "out": tmp_path / "samples.jsonl"}
    return lambda url, **more: offleash.evaluate(**asked | more, server=url)


@pytest.mark.parametrize("owner", ["somebody", "vllm"])
def test_an_endpoint_is_evaluated_without_weights_and_resumes(evaluate, monkeypatch, owner):
    monkeypatch.setenv(chat_client.KEY, "sk-very-secret")
    with chat_server(owner=owner) as (url, requests):
        evaluate(url, samples=2, system_prompt="Add.", stop="##", temperature=0.5)
        result = evaluate(url, samples=3, system_prompt="Add.", stop="##", temperature=0.5)
        with pytest.raises(OffleashError, match=r"--temperature was 0\.5"):
            evaluate(url, samples=3, system_prompt="Add.", stop="##")
    assert (result.pass_at_k[1], result.samples, result.mean_tokens) == (1, 12, 7)
    assert len(requests) == len({each["seed"] for each in requests}) == 12
    first = next(each for each in requests if each["messages"][1]["content"] == "0+1")
    assert {name: first[name] for name in first.keys() - {"at", "seed"}} == {
        "path": "/v1/chat/completions",
        "key": "Bearer sk-very-secret",
        "model": "adder",
        "messages": [{"role": "system", "content": "Add."}, {"role": "user", "content": "0+1"}],
        "max_tokens": 256,
        "temperature": 0.5,
        "top_p": 1,
        "stop": ["##"],
    }
    assert "secret" not in result.out.read_text()


def test_reasoning_and_null_content_are_read_as_the_model_wrote_them(evaluate):
    def answer(body):
        return {
            1: completion(None, "length", reasoning_content="The answer is 1."),
            2: completion("The answer is 2.", reasoning="The answer is 9."),
            3: completion(None, "content_filter"),
            4: completion([{"type": "text", "text": "The answer "}, {"type": "text", "text": "is 4."}]),
        }[total(body)]

    with chat_server(answer) as (url, _):
        rows = tiny.rows(evaluate(url).out)
    assert [(row["completion"], row["outcome"]) for row in rows] == [
        ("<think>The answer is 1.", "truncated"),
        ("<think>The answer is 9.</think>The answer is 2.", "correct"),
        ("", "truncated"),
        ("The answer is 4.", "correct"),
    ]


@pytest.mark.parametrize("as_date", [False, True])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(evaluate, as_date):
    opens = []

    def answer(body):
        opens.append(opens[0] if opens else int(time.time()) + 2)
        if (left := opens[0] - time.time()) <= 0:
            return adding(body)
        return (
            429,
            {},
            {"Retry-After": formatdate(opens[0], usegmt=True) if as_date else f"{left + 0.01:.2f}"},
        )

    with chat_server(answer) as (url, requests):
        assert evaluate(url, server_retries=1).pass_at_k[1] == 1
    assert 4 < len(requests) <= 8


def test_fields_that_a_server_refuses_are_renamed_or_left_out(evaluate):
    def strict(body):
        if "max_tokens" in body:
            return 400, {"error": {"message": "Use 'max_completion_tokens' instead."}}, {}
        return (422, {"detail": "Unknown field: seed"}, {}) if "seed" in body else adding(body)

    with chat_server(strict) as (url, requests):
        assert evaluate(url, max_new_tokens=9).pass_at_k[1] == 1
    assert requests[-1]["max_completion_tokens"] == 9


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((404, {"error": "No model for sk-very-secret"}, {}), "404 Not Found.*No model for \\*\\*\\*"),
        ((503, {}, {}), "Repeat the command once it is back"),
        ((429, {}, {"Retry-After": "86400"}), "1,440 minutes"),
        (completion("The ans", "abort"), "ended a reply with abort"),
        ((401, {}, {}), "Put it in OFFLEASH_API_KEY"),
        ((200, {"choices": []}, {}), "not a chat completion"),
        ((200, {"error": {"code": 402, "message": "No credit"}}, {}), "402 Payment Required.*No credit"),
        ((200, {"error": "Overloaded, sk-very-secret"}, {}), r"Overloaded, \*\*\*.*once it is back"),
    ],
)
def test_a_failure_is_never_a_wrong_answer(evaluate, monkeypatch, reply, message):
    monkeypatch.setenv(chat_client.KEY, "sk-very-secret")
    calls = count()
    with chat_server(lambda body: reply if next(calls) < 50 and total(body) == 3 else adding(body)) as (
        url,
        _,
    ):
        with pytest.raises(OffleashError, match=message):
            evaluate(url, server_retries=2)
        calls = count(50)
        result = evaluate(url)
    assert (result.samples, result.pass_at_k[1]) == (4, 1)


def sums(count):
    return {"data": [{"prompt": f"{n}+1", "answer": str(n + 1)} for n in range(count)], "limit": None}


@pytest.mark.parametrize("ending", ["failure", "Ctrl-C", "verifier"])
def test_no_reply_is_lost_or_paid_for_twice(evaluate, tmp_path, ending):
    """The first request is held back until all later ones have been answered."""
    answered, others_done, ended = [], threading.Event(), threading.Event()

    def held_back():
        others_done.wait(20)
        if ending == "Ctrl-C":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if ending != "failure":
            ended.wait(20)
        return 402, {}, {}

    def answer(body):
        if total(body) == 1 and not ended.is_set():
            return held_back
        answered.append(total(body))
        if len(answered) == 19:
            others_done.set()
        return adding(body)

    is_broken = [ending == "verifier"]

    def check(solution_str, ground_truth):
        if is_broken[0] and answered and others_done.wait(20):
            raise ValueError
        return solution_str.endswith(f" {ground_truth}.")

    with chat_server(answer) as (url, _):
        with pytest.raises(KeyboardInterrupt if ending == "Ctrl-C" else OffleashError):
            evaluate(url, **sums(20), verifier=check)
        ended.set()
        assert sorted(int(row["answer"]) for row in tiny.rows(tmp_path / "samples.jsonl")) == [*range(2, 21)]
        is_broken[0] = False
        result = evaluate(url, **sums(20), verifier=check)
    assert sorted(answered) == [*range(1, 21)]
    assert tiny.rows(result.out) == [
        row | {"answer": str(n), "correct": True} for n, row in enumerate(tiny.rows(result.out), 1)
    ]


@pytest.mark.parametrize("status", [400, 403])
def test_refused_prompts_are_left_out_and_stop_nothing(evaluate, status):
    def answer(body):
        return (status, {"error": f"Too long: {body}"}, {}) if 1 <= total(body) <= 20 else adding(body)

    with chat_server(answer) as (url, requests):
        for _ in range(2):
            result = evaluate(url, **sums(30), samples=2)
            assert (result.problems, result.samples, result.pass_at_k[1]) == (10, 20, 1)
            [warning] = result.warnings
            assert "40, of 20 of the problems" in warning and "Too long" in warning
    # The refusals quote every field, and none was given up for that.
    assert all({"seed", "max_tokens"} <= each.keys() for each in requests if total(each) > 20)
    assert offleash.grade(result.out).accuracy == 1


@pytest.mark.parametrize(("problems", "good"), [(2, 0), (500, 0), (500, 30)])
def test_a_mistake_that_refuses_every_request_stops_quickly(evaluate, tmp_path, problems, good):
    calls = count()
    refusal = 400, {"error": "Bad temperature"}, {}
    with chat_server(lambda body: adding(body) if next(calls) < good else refusal) as (url, requests):
        with pytest.raises(OffleashError, match=r"Bad temperature.*sampling flags"):
            evaluate(url, **sums(problems))
        assert len(requests) < good + 50
    assert not good or len(tiny.rows(tmp_path / "samples.jsonl")) == good


def test_a_prompt_on_which_the_server_always_fails_holds_up_no_other(evaluate, tmp_path):
    with chat_server(lambda body: (500, {}, {}) if total(body) == 1 else adding(body)) as (url, _):
        with pytest.raises(OffleashError, match="row 1: 500"):
            evaluate(url, **sums(60), server_retries=0)
        assert len(tiny.rows(tmp_path / "samples.jsonl")) == 59


@pytest.mark.parametrize(
    "passing",
    [
        (200, {"error": {"code": 502, "message": "Provider down"}}, {}),
        (200, {"error": {"type": "server_error"}}, {}),
        (200, {"choices": [{"message": {"content": "So"}, "error": {"code": 429}}]}, {}),
        completion("So", "insufficient_system_resource"),
    ],
)
def test_an_error_inside_a_200_is_retried(evaluate, passing):
    calls = count()
    with chat_server(lambda body: passing if next(calls) < 2 else adding(body)) as (url, _):
        assert evaluate(url).pass_at_k[1] == 1


def test_a_long_reply_is_kept_and_an_endless_one_is_called_that(evaluate, monkeypatch):
    def answer(body):
        return completion("The answer is 1.", reasoning=" " * 5_000_000) if total(body) == 1 else adding(body)

    with chat_server(answer) as (url, requests):
        result = evaluate(url, server_retries=0)
        assert (result.samples, result.pass_at_k[1]) == (4, 1)
        monkeypatch.setattr(chat_client, "_LARGEST_REPLY", 1_000_000)
        assert "over 1 MB" in evaluate(url, samples=2).warnings[0]
    assert len(requests) == 8


def test_half_a_character_is_sent_as_the_file_has_it(evaluate):
    with chat_server() as (url, _):
        assert evaluate(url, data=[{"prompt": "1+1 \ud83d", "answer": "2"}]).pass_at_k[1] == 1


def test_a_reply_that_the_model_did_not_end_is_truncated_to_every_command(evaluate):
    ended = ["stop", "eos", "eos_token", "end_turn", "stop_sequence", "COMPLETE", None]
    reasons = [*ended, "length", "model_length", "MAX_TOKENS", "content_filter", "a_new_reason"]
    expected = [reason in ended for reason in reasons]
    with chat_server(lambda body: completion(f"So far {total(body)}", reasons[total(body) - 1])) as (url, _):
        rows = tiny.rows(evaluate(url, **sums(len(reasons))).out)
    assert [row["outcome"] for row in rows] == ["correct" if each else "truncated" for each in expected]
    assert [row.get("finish_reason") for row in rows] == reasons
    theirs = [
        {name: row.get(name) for name in ("id", "completion", "answer", "finish_reason")} for row in rows
    ]
    for samples in (rows, theirs):
        assert [row["correct"] for row in offleash.grade(samples).rows] == expected
        assert offleash.audit(samples, samples).pass_at_k["base"][1] == pytest.approx(7 / 12)


def test_a_reply_that_was_cut_off_reaches_no_environment_when_it_is_graded_again(evaluate, tmp_path):
    game = (
        "class Game:\n seen = 0\n def step(self, reply): self.seen = {}\n def score(self): return self.seen"
    )
    with chat_server(lambda body: completion("So", "length" if total(body) % 2 else "stop")) as (url, _):
        for score in (1, 2):
            (tmp_path / "game.py").write_text(game.format(score))
            result = evaluate(url, env=f"{tmp_path}/game.py:Game", max_turns=1)
            assert [row["correct"] for row in tiny.rows(result.out)] == [False, True] * 2


def test_a_judge_that_refuses_max_tokens_and_a_temperature_still_judges():
    def reasoning_model(body):
        if "max_tokens" in body:
            return 400, {"error": {"message": "Use 'max_completion_tokens' instead."}}, {}
        if "temperature" in body:
            return 400, {"error": {"message": "'temperature' does not support 0 with this model."}}, {}
        return completion("Story 17")

    with chat_server(reasoning_model) as (url, _), closing(Endpoint(url, None, 30, 0, print)) as judge:
        judge.check()
        assert judge.choose([Choice("Which?", "17", "18")]) == [1]


def test_top_p_is_left_out_where_it_is_refused_only_if_that_changes_nothing(evaluate, tmp_path):
    def either(body):
        refusal = {"error": {"message": "`temperature` and `top_p` cannot both be specified"}}
        return (400, refusal, {}) if "top_p" in body else adding(body)

    with chat_server(either) as (url, _):
        assert evaluate(url).pass_at_k[1] == 1
        with pytest.raises(OffleashError, match="cannot both be specified"):
            evaluate(url, top_p=0.9, out=tmp_path / "other.jsonl")


def test_a_judge_that_was_cut_off_gives_no_verdict():
    with (
        chat_server(lambda body: completion("Story 17", body["messages"][0]["content"])) as (url, _),
        closing(Endpoint(url, None, 30, 0, print)) as judge,
    ):
        reasons = ["stop", "length", "content_filter"]
        assert judge.choose([Choice(reason, "17", "18") for reason in reasons]) == [1, None, None]
        assert judge.write(reasons, 5) == ["Story 17", "Story 17", None]  # A summary has a limit of ours.


def test_what_needs_a_tokenizer_is_refused(evaluate):
    with chat_server() as (url, requests):
        with pytest.raises(OffleashError, match="--raw-prompts cannot apply"):
            evaluate(url, raw_prompts=True)
        with pytest.raises(OffleashError, match="single replies"):
            evaluate(url, tool="calculator")
        assert evaluate(url, dry_run=True, instruction="Be brief.").prompt == "0+1\n\nBe brief."
    assert not requests


def test_no_key_reaches_a_server_that_it_may_not_be_for(evaluate, monkeypatch):
    monkeypatch.setenv(chat_client.KEY, "1")
    with chat_server() as (url, requests):
        assert evaluate(url).pass_at_k[1] == 1  # A placeholder is not cut out of the answers.
        monkeypatch.setenv("VLLM_API_KEY", "of-the-cluster")
        with pytest.raises(OffleashError, match="Unset the one that is not for this --server"):
            evaluate(url, samples=2)
    assert {each["key"] for each in requests} == {"Bearer 1"}
