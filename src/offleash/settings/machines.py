"""The settings that say which model runs where."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    model_validator,
)

from offleash.settings.base import Precision, Settings, Several, about, with_underscores
from offleash.settings.redaction import redacted_url


class ModelSettings(Settings):
    heading = "Model and machine"
    model: Any = about(
        "A Hugging Face name, lab:NAME, or the folder of a model, adapter, run or checkpoint.",
        on_change="content",
        common=True,
    )
    revision: str | None = about("A branch, tag or commit of the model.", on_change="content")
    device: str = about(
        "cpu, cuda, cuda:N, mps, or auto for the fastest there is.", "auto", on_change="rounding"
    )
    precision: Annotated[Literal["float32", "bfloat16", "float16"] | None, Precision] = about(
        "float32, bfloat16 or float16, to compute in. Default: 16 bits on a GPU or CPU where that is faster.",
        on_change="rounding",
        keep_stored=True,
    )
    load_in_4bit: bool = about(
        "Keep the model's linear layers in 4 bits, by bitsandbytes. Training then takes a LoRA, as in QLoRA.",
        False,
    )
    torch_compile: bool | None = about(
        "Compile the model's layer with torch.compile. Default: if the job is long enough to repay that.",
        on_change="rounding",
        keep_stored=True,
    )
    cache_gb: float | None = about(
        "Memory for the sampler's KV cache. Default: 1 on a CPU, and most of what is free on a GPU.",
        gt=0,
        on_change="rounding",
    )
    seed: int = about("Decides every random choice.", 0)
    dry_run: bool = about(
        "Check everything, estimate the memory and show one prompt, without loading weights.",
        False,
        on_change="allow",
        common=True,
    )


def _address(given: str) -> str:
    url = given.strip() if "://" in given else f"http://{given.strip()}"
    try:
        parts = urlsplit(url)
        usable = (
            parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        )
    except ValueError:
        usable = False
    if usable and ("@" in parts.netloc or parts.query):
        raise ValueError("--server may hold no password or query. Put the key in VLLM_API_KEY.")
    if not usable or "," in url or " " in url:
        raise ValueError(
            f"--server cannot be {redacted_url(given)!r}. Give addresses such as http://HOST:8000, with spaces between."
        )
    return url.partition("#")[0].rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")


def _vllm_flags(given: dict[str, Any]) -> dict[str, Any]:
    options = with_underscores({name.lstrip("-"): value for name, value in given.items()})
    for name in options.keys() & {"model", "host", "port", "uds", "logprobs_mode", "generation_config"}:
        raise ValueError(f"Offleash sets vLLM's {name} itself. Leave that --vllm-option out.")
    for secret, variable in (("api_key", "VLLM_API_KEY"), ("hf_token", "HF_TOKEN")):
        # vLLM also takes the beginning of a flag's name.
        if any(secret.startswith(name) or name.startswith(secret) for name in options):
            raise ValueError(
                f"--vllm-option {secret} would be written down in the list of processes. Put it in {variable}."
            )
    return options


class ServerSettings(Settings):
    heading = "Sampling with vLLM"
    vllm: bool = about("Start vLLM on this machine, and sample with it.", False, on_change="sampling")
    vllm_python: str | None = about("The Python that has vLLM, if it is not this one.", on_change="allow")
    vllm_option: Annotated[dict[str, Any], AfterValidator(_vllm_flags)] = about(
        "One of vLLM's own flags, such as tensor_parallel_size=2.", {}, on_change="sampling"
    )
    server: Annotated[list[Annotated[str, AfterValidator(_address)]], Several] = about(
        "The URLs of running servers: vLLM's or, for eval, also llama.cpp's or any OpenAI-style chat endpoint.",
        [],
        on_change="sampling",
        metavar="URL",
    )
    server_timeout: float = about(
        "Seconds to wait for one reply, or for vLLM to start.", 3600, gt=0, on_change="allow"
    )
    server_retries: int = about(
        "Times to repeat a failed request, after pauses that double up to a minute.",
        8,
        ge=0,
        le=1000,
        on_change="allow",
    )

    @property
    def uses_servers(self) -> bool:
        return self.vllm or bool(self.server)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.vllm and self.server:
            raise ValueError("--vllm starts a server, and --server names running ones. Leave one out.")
        if not self.vllm and (self.vllm_python or self.vllm_option):
            raise ValueError("--vllm-python and --vllm-option are for --vllm. Add it, or leave them out.")
        return self


class ScaleSettings(Settings):
    """For training with several processes, with servers or in bfloat16."""

    heading = "Training at scale"
    sharded: bool = about(
        "Under torchrun, spread weights and optimiser over the processes (FSDP2).",
        False,
        on_change="rounding",
    )
    overlap: bool = about(
        "Let the servers sample the next step while this one trains.", False, on_change="sampling"
    )
    importance_cap: float = about(
        "The largest weight with which a token is corrected for having been "
        "sampled by a server or in 16 bits.",
        2.0,
        ge=1,
    )
    max_logprob_gap: float = about(
        "Stop if a server's log-probabilities are on average this far from the trainer's.",
        0.1,
        gt=0,
        on_change="allow",
    )
    server_folder: Path | None = about(
        "A folder that the servers see too, for handing over new weights. Default: --out.", on_change="allow"
    )
