"""No key in an address or in vLLM's options is shown."""

import asyncio
import logging
import traceback

import pytest
from standin import StandIn

from offleash import OffleashError
from offleash.assistants.base import Endpoint
from offleash.cli.main import main
from offleash.servers.vllm import VllmServer
from offleash.settings import EvalSettings, read_settings
from offleash.settings.redaction import redacted_setting, redacted_url

KEY = "sk-hush"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://host:8000/v1", "http://host:8000/v1"),
        (f"https://[::1]:80/{KEY}/openai/v1", "https://[::1]:80/***/openai/v1"),
        (f"https://me:{KEY}@host?key={KEY}#{KEY}", "https://***@host?***"),
        (f"http://me:{KEY}/{KEY}@host", "http://***"),
        (f"host:1/a@{KEY}#{KEY}", "host:1/***#***"),
    ],
)
def test_an_address_is_shown_without_what_could_be_a_key(url, shown):
    assert redacted_url(url) == shown == redacted_url(shown)


def test_of_vllms_options_only_the_secrets_are_hidden():
    plain = {"max_num_batched_tokens": 8, "hf_overrides": '{"eos_token_id":2}', "tokenizer": "org/name"}
    secret = {
        "model_loader_extra_config": {"s3": [{"secret_access_key": KEY}]},
        "additional_config": f'{{"apiKey": "{KEY}"}}',
        "otlp_traces_endpoint": f"grpc://host/{KEY}",
    }
    shown = redacted_setting("vllm_option", plain | secret)
    assert KEY not in str(shown) and plain.items() <= shown.items()
    assert redacted_setting("vllm_option", shown) == shown


@pytest.mark.parametrize(
    "given",
    [
        {"server": f"http://127.0.0.1:1?key={KEY}"},
        {"server": f"ftp://me:{KEY}@127.0.0.1"},
        {"server": f"127.0.0.1:1/{KEY},127.0.0.1:2/{KEY}"},
        {"judge": f"127.0.0.1:1/{KEY}/v1"},
        {"judge": f"htp://127.0.0.1/{KEY}"},
        {"vllm": True, "vllm_option": {"hf_tok": KEY}},
    ],
)
def test_a_refusal_quotes_no_key(given):
    with pytest.raises(OffleashError) as refusal:
        read_settings(EvalSettings, None, {"model": "m", "task": "arithmetic", "out": "s.jsonl", **given})
    assert KEY not in "".join(traceback.format_exception(refusal.value)) + str(refusal.value.__context__)
    assert any(flag in str(refusal.value) for flag in ("--server", "--judge", "--vllm-option"))


@pytest.mark.parametrize("arguments", [["eval", "--sever"], ["report"], ["overthinking"]])
def test_nor_does_that_of_an_address_in_the_wrong_place(arguments, capsys):
    assert main([*arguments, f"http://127.0.0.1:1/{KEY}"]) == 2
    assert KEY not in (said := capsys.readouterr().err) and "127.0.0.1:1/***" in said


def test_a_key_in_the_path_is_sent_but_neither_said_nor_logged(options, caplog):
    caplog.set_level(logging.INFO)
    with StandIn(options["model"]) as standin:
        standin.interfere = lambda path, body: (503, {"error": f"Nothing serves {path}"})
        url = f"{standin.url}/{KEY}"
        with pytest.raises(OffleashError, match=r"Nothing serves /\*\*\*/v1/models") as of_server:
            asyncio.run(VllmServer(url, 30, 0, print).connect())
        with pytest.raises(OffleashError, match="503") as of_judge:
            Endpoint(url, None, 30, 0, print).check()
    assert [path for path, _ in standin.log] == [f"/{KEY}/v1/models", f"/{KEY}/chat/completions"]
    assert "HTTP Request" in caplog.text and KEY not in f"{of_server.value} {of_judge.value} {caplog.text}"
