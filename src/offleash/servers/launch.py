"""Starting vLLM on a Unix socket that only its user can reach, and always stopping it again."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import httpx

from offleash.errors import OffleashError
from offleash.servers import watchdog as watchdog
from offleash.settings.redaction import keys_in_options, without_keys

_ENTRY = "vllm.entrypoints.launchers.api_server.entry"
_SOCKET = "vllm.sock"
_LONGEST_SOCKET_PATH = 103  # This is macOS's limit in bytes. Linux allows 107.
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_LINES_SHOWN = 8

# With these variables, vLLM would take itself for a rank of the training job.
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
_ENVIRONMENT = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def check_installed(python: str) -> None:
    program = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"
    try:
        missing = subprocess.run([python, "-c", program], capture_output=True).returncode
    except OSError as error:
        raise OffleashError(f"Cannot run {python}: {error.strerror}. Check --vllm-python.") from None
    if missing:
        raise OffleashError(
            f"{python} has no vLLM. Install it, or name the Python of another environment with --vllm-python."
        )


def lora_options(rank: int) -> dict[str, Any]:
    if rank > _LORA_RANKS[-1]:
        raise OffleashError(f"vLLM takes adapters up to rank {_LORA_RANKS[-1]}. Lower --lora-rank.")
    max_rank = next(each for each in _LORA_RANKS if each >= rank)
    return {"enable_lora": True, "max_lora_rank": max_rank} if rank else {}


class VllmProcess:
    """`options` are vLLM's own flags, with underscores."""

    url = "http://localhost"
    """Only fills the Host header. Requests go through `socket`."""

    def __init__(
        self, python: str, options: Mapping[str, Any], environment: Mapping[str, str], log: Path
    ) -> None:
        self.socket, self._log, self._keys = _private_socket(), log, list(keys_in_options(options))
        required = {
            "uds": str(self.socket),
            "logprobs_mode": "processed_logprobs",
            "generation_config": "vllm",
        }
        flags = _flags({"uvicorn_log_level": "warning", **options, **required})
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUN_VARIABLES)
        }
        # vLLM runs programs of its own environment, such as ninja.
        folder = str(Path(shutil.which(python) or python).absolute().parent)
        inherited["PATH"] = os.pathsep.join([folder, inherited.get("PATH", os.defpath)])
        under_watchdog = [sys.executable, "-I", watchdog.__file__, str(self.socket.parent)]
        try:
            # vLLM logs its options, and those may hold a key.
            with open(log, "wb", opener=partial(os.open, mode=0o600)) as output:
                # The server gets its own process group, so that it survives Ctrl-C while the step finishes.
                self._process = subprocess.Popen(
                    [*under_watchdog, python, "-m", _ENTRY, *flags],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env={**inherited, **environment, **_ENVIRONMENT},
                    start_new_session=True,
                )
        except OSError:
            self.socket.parent.rmdir()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()  # This closes the watchdog's standard input, so it stops the server.

    def wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(self.socket)), trust_env=False) as http:
            while time.monotonic() < deadline:
                self.check_alive()
                with suppress(httpx.TransportError):
                    if http.get(f"{self.url}/health").is_success:
                        return
                time.sleep(0.2)
        raise OffleashError(
            f"vLLM was not ready in {timeout:g} s. See {self._log}, or raise --server-timeout."
        )

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            lines = without_keys(self._log.read_text(errors="replace"), self._keys).splitlines()
            # The cause is usually in the engine's traceback, well above the last one.
            errors = [line for line in lines if "Error: " in line or "error: " in line]
            shown = "".join(f"\n  {line[:400]}" for line in (errors or lines)[-_LINES_SHOWN:])
            raise OffleashError(
                f"vLLM has stopped. From {self._log}:{shown}\n"
                "Put that right, with --vllm-option if need be, and repeat the command."
            )


def _private_socket() -> Path:
    """Return a path in a new folder that only this user can enter, and that is short enough for a socket."""
    folder = tempfile.mkdtemp(prefix="offleash-")
    # A job scheduler's TMPDIR can be long.
    if len(os.fsencode(Path(folder, _SOCKET))) > _LONGEST_SOCKET_PATH:
        Path(folder).rmdir()
        folder = tempfile.mkdtemp(prefix="offleash-", dir="/tmp")
    return Path(folder, _SOCKET)


def _flags(options: Mapping[str, Any]) -> Sequence[str]:
    flags = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            flags.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    return flags
