"""A stand-in for vLLM 0.32's server, with the replies that the real one gives. It runs the stock model.

`test_real_vllm.py` holds the two to the same replies. `python standin.py` takes vLLM's flags.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from weakref import WeakSet

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

_LOADING = threading.Lock()  # transformers changes global state while it loads.
_COMPUTING = threading.Lock()  # Threads that take turns at every operation are slower than one.
# What a model's generation config might hold. vLLM uses these where a request says nothing.
INHERITED = {"temperature": 0.3, "top_k": 2, "top_p": 0.5, "repetition_penalty": 1.3, "min_p": 0.2}


def error(code, kind, message):
    return code, {"error": {"message": message, "type": kind, "param": None, "code": code}}


class StandIn(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(
        self, model, uds=None, max_model_len=2048, dev_mode=True, lora=True, mode="processed_logprobs"
    ):
        """It listens on the Unix socket `uds`, or else on a free port of the loopback."""
        self.address_family = socket.AF_UNIX if uds else socket.AF_INET
        super().__init__(uds or ("127.0.0.1", 0), _Handler)
        self.url = None if uds else f"http://127.0.0.1:{self.server_address[1]}"
        self.root, self.max_model_len, self.mode = str(model), max_model_len, mode
        self.routes = {
            "/v1/models": self.models,
            "/v1/completions": self.complete,
            "/health": lambda _: (200, ""),
        }
        if lora:
            self.routes |= {
                "/v1/load_lora_adapter": self.load_lora,
                "/v1/unload_lora_adapter": self.unload_lora,
            }
        if dev_mode:
            self.routes |= {
                "/weight_info": lambda _: (200, {"weight_version": self.label}),
                "/update_weight_version": self.relabel,
                "/collective_rpc": self.reload,
                "/sleep?level=1": lambda _: self.set_asleep(True),
                "/wake_up": lambda _: self.set_asleep(False),
            }
        self.log, self.key, self.has_tokenizer = [], None, True
        self.interfere = lambda path, body: None
        """May give a reply in place of the usual one, or "hang up"."""
        self.restart()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def process_request(self, request, address):
        self.connections.add(request)
        super().process_request(request, address)

    def restart(self):
        """Like a new process, it answers nothing that the old one had accepted."""
        self.connections = WeakSet()
        self.model, self.adapters, self.label, self.asleep = _load(self.root), {}, "default", False

    def bodies(self, path):
        return [body for each, body in self.log if each == path]

    def models(self, _):
        cards = [(self.root, self.root, None, self.max_model_len)]
        cards += [(name, path, self.root, None) for name, (path, _) in list(self.adapters.items())]
        names = ("id", "root", "parent", "max_model_len")
        data = [
            {"object": "model", "owned_by": "vllm", **dict(zip(names, card, strict=True))} for card in cards
        ]
        return 200, {"object": "list", "data": data}

    def load_lora(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters:
            return error(400, "InvalidUserInput", f"The lora adapter '{name}' has already been loaded.")
        if not Path(path, "adapter_config.json").exists():
            return error(404, "NotFoundError", f"Loading lora {name} failed: No adapter found for <path>")
        base = _load(self.root)
        base.load_state_dict(self.model.state_dict())
        with _LOADING:
            self.adapters[name] = path, PeftModel.from_pretrained(base, path)
        return 200, f"Success: LoRA adapter '{name}' added successfully."

    def unload_lora(self, body):
        if self.adapters.pop(name := body["lora_name"], None):
            return 200, f"Success: LoRA adapter '{name}' removed successfully."
        return error(404, "NotFoundError", f"The lora adapter '{name}' cannot be found.")

    def relabel(self, body):
        self.label = body["new_version"]
        return 200, {"success": True, "new_version": self.label}

    def reload(self, body):
        assert body["method"] == "reload_weights" and not self.asleep
        self.model = _load(body["kwargs"]["weights_path"])
        return 200, {"results": [None]}

    def set_asleep(self, asleep):
        self.asleep = asleep
        return 200, {"status": "sleeping", "level": 1} if asleep else {"status": "awake", "tags": None}

    @torch.inference_mode()
    def complete(self, body):
        assert not self.asleep, "the real one would never reply"
        name, asked = body["model"], {**INHERITED, **body}
        if name != self.root and name not in self.adapters:
            return error(404, "NotFoundError", f"The model `{name}` does not exist.")
        if asked["temperature"] > 2:
            return error(
                400, "BadRequestError", f"temperature must be in [0, 2], got {asked['temperature']}."
            )
        if body.get("stop") and not self.has_tokenizer:  # As vLLM 0.36 does.
            return error(
                400, "BadRequestError", "stop strings need a tokenizer, and skip_tokenizer_init is set"
            )
        if len(body.get("stop") or ()) > 4:
            return error(400, "BadRequestError", "stop takes at most 4 strings")
        assert (asked["top_p"], asked["repetition_penalty"], asked["min_p"]) == (1, 1, 0), "not written"
        model = self.model if name == self.root else self.adapters[name][1]
        generator, ids, logprobs = torch.Generator().manual_seed(body["seed"]), [], []
        while len(ids) < body["max_tokens"] and not set(ids[-1:]) & set(body["stop_token_ids"]):
            with _COMPUTING:
                raw = model(input_ids=torch.tensor([body["prompt"] + ids]), use_cache=False).logits[0, -1]
            logits = raw.clone()
            for token, bias in body.get("logit_bias", {}).items():
                logits[int(token)] += bias
            logits /= asked["temperature"] or 1
            if asked["top_k"]:
                logits = logits.masked_fill(logits < logits.topk(asked["top_k"]).values[-1], -torch.inf)
            drawn = logits.softmax(0).multinomial(1, generator=generator)
            ids.append(int(drawn if asked["temperature"] else logits.argmax()))
            logprobs.append(float((raw if self.mode == "raw_logprobs" else logits).log_softmax(0)[ids[-1]]))
        stopped = ids[-1] in body["stop_token_ids"]
        choice = {
            "index": 0,
            "text": "",
            "logprobs": {"token_logprobs": logprobs, "tokens": [f"token_id:{token}" for token in ids]},
            "finish_reason": "stop" if stopped else "length",
            "stop_reason": ids[-1] if stopped else None,
            "token_ids": ids,
            "prompt_token_ids": body["prompt"],
        }
        return 200, {"object": "text_completion", "model": name, "choices": [choice]}


class _Handler(BaseHTTPRequestHandler):
    def reply(self):
        server, sent = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(sent) if sent else None
        server.log.append((self.path, body))
        outcome = server.interfere(self.path, body)
        if outcome == "hang up":
            return
        if (
            server.key
            and self.path.startswith("/v1")
            and self.headers["Authorization"] != f"Bearer {server.key}"
        ):
            outcome = 401, {"error": "Unauthorized"}
        code, content = outcome or server.routes.get(self.path, lambda _: (404, {"detail": "Not Found"}))(
            body
        )
        if self.request not in server.connections:
            return
        encoded = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    do_GET = do_POST = reply

    def log_message(self, *_):
        pass


def _load(folder):
    with _LOADING:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def main():
    """Like the real one it has a worker process, here one that ignores SIGTERM. It notes what it is asked."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--model", "--uds", "--max-model-len", "--logprobs-mode", "--quantization"):
        parser.add_argument(flag)
    for flag in ("--enable-lora", "--skip-tokenizer-init"):
        parser.add_argument(flag, action="store_true")
    flags, _ = parser.parse_known_args()
    if flags.quantization:
        raise ValueError(f"Unknown quantization method: {flags.quantization}")
    worker = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"])
    server = StandIn(
        flags.model,
        flags.uds,
        int(flags.max_model_len),
        os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        flags.enable_lora and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "True",
        flags.logprobs_mode or "raw_logprobs",
    )
    server.has_tokenizer = not flags.skip_tokenizer_init
    start = {
        "path": os.environ["PATH"],
        "pids": [os.getpid(), worker.pid, os.getppid()],
        "flags": sys.argv[1:],
        "variables": list(os.environ),
    }
    print(json.dumps(start), flush=True)
    server.interfere = lambda path, body: print(json.dumps({"path": path}) + "\n", end="", flush=True)
    with server:
        time.sleep(600)


if __name__ == "__main__":
    main()
