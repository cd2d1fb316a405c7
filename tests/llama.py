"""llama.cpp's own server, on a loopback port of the test's."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx
import torch

PROGRAM = shutil.which("llama-server")


@contextmanager
def serving(file, *flags):
    """Gives a client of it. Its cache is float32, so that only the file's rounding remains."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        PROGRAM,
        "-m",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--offline",
        "--no-webui",
        "--no-warmup",
    ]
    command += [
        "-c",
        512,
        "-t",
        1,
        "-np",
        2,
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
        "-fit",
        "off",
        *flags,
    ]
    log = file.with_suffix(".log")
    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            while not _is_ready(client):
                assert process.poll() is None, log.read_text()[-3000:]
                time.sleep(0.05)
            yield client
        finally:
            process.kill()


def _is_ready(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def tokens(client, text):
    return client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]


def distance(client, model, ids):
    """In total variation, between its next token's distribution and the model's."""
    with torch.no_grad():
        ours = model(torch.tensor([ids])).logits[0, -1].softmax(0)
    # It reports nothing for a token that is half a character, so it is made to draw a whole one.
    body = {
        "prompt": ids,
        "n_predict": 1,
        "n_probs": len(ours),
        "grammar": 'root ::= "a"+',
        "cache_prompt": False,
    }
    [position] = client.post("/completion", json=body).json()["completion_probabilities"]
    theirs = torch.zeros_like(ours)
    theirs[[each["id"] for each in position["top_logprobs"]]] = torch.tensor(
        [each["logprob"] for each in position["top_logprobs"]]
    ).exp()
    return (ours - theirs).abs().sum().item() / 2
