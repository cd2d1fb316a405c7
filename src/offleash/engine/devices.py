"""Choosing a process's device and default precision, and watching its memory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from offleash.engine.swapping import LLAMA_FAMILY
from offleash.errors import OffleashError
from offleash.processes import local_rank, local_world_size, process_count

# A narrower model, such as the lab's, spends its time outside the products, and has exact probabilities to keep.
_NARROWEST_IN_BFLOAT16 = 512
# On a CPU, compiling takes 13 s if it is not cached, and saves 5 µs for each token in each layer.
_TOKENS_TIMES_LAYERS_WORTH_COMPILING = 2_500_000
GB = 2**30
_OVERFLOW_IN_FLOAT16 = ("gemma", "gpt_oss")
_NVIDIA_DEVICE = Path("/dev/nvidiactl")
# The rest is for a prefill's activations, the logits and the allocator's gaps.
_CACHES_SHARE_OF_FREE_MEMORY = 0.7


def choose_device(name: str) -> torch.device:
    """Return the named device, after checking that it works. Under torchrun, use the local rank's GPU."""
    name, alone = name.lower(), process_count() == 1
    if name == "auto":
        if torch.cuda.is_available():
            name = "cuda"
        elif alone and torch.backends.mps.is_available():
            name = "mps"
        else:
            name = "cpu"
    if not alone and name != "cpu":
        if name != "cuda":
            raise OffleashError(f"Several processes cannot share {name}. Give --device cuda or cpu.")
        if local_world_size() > (gpus := torch.cuda.device_count()):
            raise OffleashError(
                f"This machine has {local_world_size()} processes and {gpus} GPUs. Lower --nproc-per-node."
            )
        name = f"cuda:{local_rank()}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise OffleashError(_why_it_fails(name, error)) from None
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # A CUDA graph is captured on the current device.
    return device


def _why_it_fails(name: str, error: Exception) -> str:
    said = str(error).strip().partition("\n")[0].rstrip(".")
    if is_out_of_memory(error):
        return f"The GPU {name} is full. End what nvidia-smi shows on it, or give another --device."
    if "no kernel image" in said:
        return f"This build of torch has no kernels for the GPU {name}. Get one that has, from pytorch.org."
    return f"This machine has no device {name!r} that torch can use: {said}. Give --device cpu."


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu" and _NVIDIA_DEVICE.exists() and not torch.cuda.is_available():
        return "cpu (torch cannot use this machine's NVIDIA GPU)"
    return str(device)


def free_bytes(device: torch.device) -> float | None:
    """Return the memory that this process can still fill, or None where the system would swap instead of refusing."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def predictable_kernels() -> Iterator[None]:
    """Within the block, float32 products are not rounded to TF32, and attention does not use cuDNN.

    cuDNN takes most of a second to plan each new shape, and every batch brings new ones.
    """
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    usual, overall = [each.fp32_precision for each in backends], "highest"
    with suppress(RuntimeError):  # torch refuses to say, once a backend has a setting of its own.
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, usual, strict=True):
            backend.fp32_precision = precision


def default_precision(device: torch.device, config: Any, *, on_fast_path: bool = True) -> str:
    """Return a 16-bit dtype where it is faster, judging by the processor's features so that a run can be repeated.

    On a CPU that takes the right units, and a model that our mixed-precision layers both sample and train.
    """
    text = config.get_text_config()
    if getattr(text, "hidden_size", _NARROWEST_IN_BFLOAT16) < _NARROWEST_IN_BFLOAT16:
        return "float32"
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) >= (8, 0):
            return "bfloat16"
        return "float32" if text.model_type.startswith(_OVERFLOW_IN_FLOAT16) else "float16"
    is_llama = text.model_type in map(str.lower, LLAMA_FAMILY)
    gains = device.type == "cpu" and on_fast_path and is_llama and (has_amx() or has_amds_bfloat16())
    return "bfloat16" if gains else "float32"


def compiling_pays(device: torch.device, config: Any, most_tokens: int) -> bool:
    """Return whether this machine can compile the model's layer, and sampling so many tokens would repay that."""
    text = config.get_text_config()
    return (
        device.type in ("cpu", "cuda")
        and text.model_type in map(str.lower, LLAMA_FAMILY)
        and text.hidden_size >= _NARROWEST_IN_BFLOAT16
        and most_tokens * text.num_hidden_layers >= _TOKENS_TIMES_LAYERS_WORTH_COMPILING
        and bool(shutil.which(os.environ.get("CXX", "c++")))
    )


def has_amx() -> bool:
    """Return whether the processor has Intel's matrix units for bfloat16, and the kernel lets us use them."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16")) and torch.cpu._init_amx()


def has_amds_bfloat16() -> bool:
    """Return whether this is an AMD processor with `avx512_bf16`. On Intel's, that is slower than float32."""
    features = torch.cpu.get_capabilities()
    return "AMD" in str(features.get("cpu_name")) and bool(features.get("avx512_bf16"))


def release_cached_memory(_: object = None) -> None:
    """Release the GPU memory that torch has cached, so that a server on the same GPU can use it."""
    torch.cuda.empty_cache()


def forget_shapes(device: torch.device) -> None:
    """Drop the graph that MPS keeps for every shape that it has seen, or a run's memory would grow without end."""
    if device.type == "mps":
        torch.mps.empty_cache()
        getattr(torch.mps, "clear_graph_cache", lambda: None)()


def default_cache_bytes(device: torch.device, taken: float = 0) -> float:
    """Return the size of the sampler's KV cache. On CUDA it is most of what is free after `taken` more bytes."""
    if device.type != "cuda":
        return GB if device.type == "cpu" else 8 * GB
    room = (free_bytes(device) or 0) - taken
    # Batching affects rounding, so the size is in whole GB, and a resumed run batches as it did before.
    return max(GB // 4, _CACHES_SHARE_OF_FREE_MEMORY * room // GB * GB)


@contextmanager
def if_out_of_memory(when: str, remedy: str) -> Iterator[None]:
    """Note on an out-of-memory error when it happened, and which setting to change."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            error.add_note(f"The device ran out of memory {when}. {remedy}")
        raise


def is_out_of_memory(error: Exception) -> bool:
    """MPS, cuBLAS and a GPU that is full from the start raise only a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        each in str(error) for each in ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    )
