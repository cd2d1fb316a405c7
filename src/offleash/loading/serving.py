"""Building a sampler on servers that are already running, or on vLLM started for the command."""

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from offleash.engine.devices import GB, release_cached_memory
from offleash.engine.families import is_multimodal, quantisation
from offleash.engine.learner import Learner
from offleash.engine.models import ModelSource, base_files, copy_processor_files, find_model, load_model
from offleash.engine.weights import save_for_sampling
from offleash.errors import OffleashError
from offleash.loading.assistants import assistant_bytes
from offleash.loading.memory import training_memory
from offleash.processes import local_world_size
from offleash.records.run import RunFolder
from offleash.records.seeds import digest
from offleash.servers.client import Server, Version
from offleash.servers.launch import VllmProcess, check_installed, lora_options
from offleash.servers.llama_cpp import LlamaServer, is_llama_cpp
from offleash.servers.pool import ServerPool, open_pool
from offleash.servers.sampler import ServerSampler, TrainingSampler
from offleash.servers.vllm import VllmServer
from offleash.servers.weight_sync import WeightSync, fresh_prefix
from offleash.settings import EvalSettings, TrainSettings
from offleash.training.plan import Plan
from offleash.training.progress import Progress
from offleash.training.task import Task

# For the trainer's CUDA context, its allocator's gaps, and scoring while the server is awake.
_SPARE_SHARE_OF_A_GPU = 0.12
_SHARED_IDS = 0.7


@dataclass(frozen=True)
class Served:
    sampler: ServerSampler
    stamp: dict[str, str]
    """What samples record for their weights. It changes whenever a file is written."""
    contents: str
    """Stands for the weights in the seeds. It is the same for a copy of the files."""


def check_serving(settings: TrainSettings | EvalSettings, source: ModelSource) -> None:
    if source.in_4bit and settings.uses_servers:
        raise OffleashError(
            f"{source.name} is in 4 bits, and a server would have other weights. Leave out --vllm and --server."
        )
    needs_files = settings.vllm or (settings.server and isinstance(settings, EvalSettings))
    if needs_files and source.loaded is not None:
        raise OffleashError("vLLM reads a model from files. Save this one, and give its folder as `model`.")
    if settings.uses_servers and isinstance(settings, EvalSettings) and source.adapter and settings.revision:
        raise OffleashError(
            "vLLM loads an adapter's latest revision. Download this one, and give its folder."
        )
    if (
        settings.uses_servers
        and isinstance(settings, TrainSettings)
        and (method := quantisation(source.config))
    ):
        raise OffleashError(
            f"A server would keep {source.name} quantised with {method}, while the trainer unpacks it. Write an "
            "unpacked copy with `offleash export --format hf`, and train that."
        )
    if settings.vllm:
        check_installed(settings.vllm_python or sys.executable)
        lora_options(_lora_rank(settings, source))


def running_servers(
    settings: TrainSettings | EvalSettings, tasks: Sequence[Task], progress: Progress, stack: ExitStack
) -> ServerPool:
    patience = settings.server_timeout, settings.server_retries
    kinds = {LlamaServer if is_llama_cpp(url) else VllmServer for url in settings.server}
    if LlamaServer in kinds and isinstance(settings, TrainSettings):
        raise OffleashError(
            "llama.cpp's server cannot follow training. Give --server vLLM's, or use it in eval."
        )
    if len(kinds) > 1:
        raise OffleashError(
            "Only some of the servers answer as llama.cpp's does. Give --server ones of one kind."
        )
    [kind] = kinds
    return _pool([kind(url, *patience, progress.note) for url in settings.server], tasks, stack)


def _started_servers(
    settings: TrainSettings | EvalSettings,
    source: ModelSource,
    tasks: Sequence[Task],
    device: torch.device,
    taken_gb: float | None,
    log: Path,
    progress: Progress,
    stack: ExitStack,
) -> ServerPool:
    """Start a server for each of the job's GPUs on this machine, beside a trainer that will hold `taken_gb`."""
    model, revision = base_files(source)
    # A multimodal class builds its processor from the tokenizer, even when its towers are left out.
    needs_tokenizer = is_multimodal(source.config) or any(task.sampling.stop for task in tasks)
    options: dict[str, Any] = {
        "model": model,
        "revision": revision,
        "dtype": settings.precision,
        "max_model_len": _context(tasks),
        "language_model_only": is_multimodal(source.config) or None,
        "skip_tokenizer_init": not needs_tokenizer or None,
        **lora_options(_lora_rank(settings, source)),
        **device_options(settings.cache_gb, device, taken_gb),
        **settings.vllm_option,
    }
    progress.working("starting vLLM", 0, 0)
    python, launched = settings.vllm_python or sys.executable, []
    for index, environment in enumerate(gpu_groups(device, int(options.get("tensor_parallel_size", 1)))):
        own_log = log.with_stem(f"{log.stem}-{index}") if index else log
        launched.append(stack.enter_context(VllmProcess(python, options, environment, own_log)))
    for each in launched:
        each.wait_until_ready(settings.server_timeout)
    patience = settings.server_timeout, settings.server_retries
    return _pool(
        [VllmServer(each.url, *patience, progress.note, each.check_alive, each.socket) for each in launched],
        tasks,
        stack,
        int(options.get("max_num_seqs") or 0),
    )


def sampled_tasks(plan: Plan) -> list[Task]:
    samples = not all(span.stage.needs_demonstrations for span in plan.timeline.stages)
    return [*([plan.task] if samples else []), *plan.eval_sets, *filter(None, [plan.drift])]


def training_sampler(
    plan: Plan,
    run: RunFolder,
    source: ModelSource,
    learner: Learner,
    pool: ServerPool | None,
    progress: Progress,
    stack: ExitStack,
) -> TrainingSampler:
    """Return the sampler for training, and start the servers if no pool is given."""
    settings = plan.settings
    folder = ((settings.server_folder or run.path).expanduser() / f".handover-{run.config().id}").resolve()
    shutil.rmtree(folder, ignore_errors=True)  # What a killed run has left.
    # It must be new, or another user could have made it. A server that we did not start may be another user's.
    folder.mkdir(0o700 if settings.vllm else 0o777, parents=True)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    device, is_tied = learner.policy.device, getattr(source.config, "tie_word_embeddings", False)
    # vLLM for CPUs packs a copy of a tied output layer, which a reload would leave as it was.
    unties = pool is None and device.type == "cpu" and is_tied and not learner.policy.has_adapter
    if pool is None:
        learner.workers.all(learner.workers, release_cached_memory)
        memory = training_memory(plan, source, device)
        taken = memory.resident + settings.overlap * memory.update if memory else _taken_so_far(device)
        served = _untied(learner, source, folder / "start") if unties else source
        pool = _started_servers(
            settings, served, sampled_tasks(plan), device, taken, run.path / "vllm.log", progress, stack
        )
    weight_sync = WeightSync(learner, pool, folder, settings.max_logprob_gap, unties=unties)
    return TrainingSampler(pool, weight_sync, shares_device=settings.vllm and not settings.overlap)


def _untied(learner: Learner, source: ModelSource, folder: Path) -> ModelSource:
    save_for_sampling(learner, folder, unties=True)
    source.tokenizer.save_pretrained(folder)
    copy_processor_files(source, folder)
    return find_model(folder)


def evaluation_sampler(
    settings: EvalSettings,
    source: ModelSource,
    task: Task,
    device: torch.device,
    log: Path,
    progress: Progress,
    stack: ExitStack,
) -> Served:
    """An adapter is loaded onto vLLM, and a whole model must be the one that it serves.

    For llama.cpp, the model only gives the prompts.
    """
    if source.base_weights:
        load_model(
            source, torch.device("cpu"), torch.bfloat16
        )  # It refuses an adapter whose base has changed.
    if settings.vllm:
        taken = assistant_bytes(settings.judge) / GB or None
        pool = _started_servers(settings, source, [task], device, taken, log, progress, stack)
    else:
        pool = running_servers(settings, [task], progress, stack)
    if of_llama_cpp := [server for server in pool.servers if isinstance(server, LlamaServer)]:
        return _served_file(pool, of_llama_cpp, source, task)
    model = base_files(source)[0]
    for server in pool.servers:
        names = {server.card["id"], server.card["root"]}
        if not {model, source.name} & {*names, *(os.path.realpath(name) for name in names)}:
            raise OffleashError(
                f"The server {server.name} serves {server.card['root']}, not {model}. Serve that model, or give "
                f"--vllm. If they are the same, start the server with --served-model-name {model}."
            )
    adapter = str(Path(source.name).resolve()) if Path(source.name).is_dir() else source.name
    version = Version(f"{fresh_prefix()}-0", adapter if source.adapter else None)
    files, elsewhere = _whereabouts(source)
    contents = digest(sorted(map(_glimpse, files)), elsewhere, source.revision)
    return Served(ServerSampler(pool, version), {"weights": served_fingerprint(source)}, contents)


def _served_file(pool: ServerPool, servers: Sequence[LlamaServer], source: ModelSource, task: Task) -> Served:
    prompt, card = task.prompter.render(task.problems[0]), servers[0].card
    if any(server.card != card for server in servers):
        raise OffleashError("The servers hold different files. Give --server ones that serve the same.")
    pool.load_version(Version(""))
    ours = source.tokenizer.encode(prompt.text, add_special_tokens=False)
    # The two may cut up odd text differently, while another vocabulary shares hardly an id.
    theirs = pool.ask(partial(servers[0].tokens_of, prompt.text))
    if card["n_vocab"] < len(source.tokenizer) or len(set(ours) & set(theirs)) < _SHARED_IDS * len(set(ours)):
        raise OffleashError(
            f"{card['root']} has another vocabulary than {source.name}. Give as --model what the file was made from."
        )
    file = Path(card["root"])
    changed, contents = (file.stat().st_mtime_ns, _glimpse(file)) if file.is_file() else (None, digest(card))
    stamp = {"weights": f"served-{digest(card, changed)}", "served_file": file.name}
    return Served(ServerSampler(pool, Version("")), stamp, contents)


def served_fingerprint(source: ModelSource) -> str:
    """Tell one model from another without reading its weights, which may not be on this machine."""
    files, elsewhere = _whereabouts(source)
    changes = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return f"served-{digest(changes, elsewhere, source.revision)}"


def _whereabouts(source: ModelSource) -> tuple[list[Path], list[str]]:
    """Return the model's and adapter's files that are on this machine, and the names of those that are not."""
    folders = [Path(base_files(source)[0]), Path(source.name)]
    files = sorted({file for folder in folders for file in folder.glob("*.safetensors")})
    return files, [str(each) for each in folders if not each.is_dir()]


def _glimpse(file: Path) -> str:
    """Return a fingerprint of a file of any size, from about 4,096 bytes spread over it."""
    size = file.stat().st_size
    return digest(size and np.memmap(file, mode="r")[:: size // 4096 | 1].tolist())


def _pool(
    servers: Sequence[Server], tasks: Sequence[Task], stack: ExitStack, max_num_seqs: int = 0
) -> ServerPool:
    return stack.enter_context(open_pool(servers, _context(tasks), max_num_seqs))


def _context(tasks: Sequence[Task]) -> int:
    return max(task.longest for task in tasks)


def _lora_rank(settings: TrainSettings | EvalSettings, source: ModelSource) -> int:
    return int(getattr(source.adapter, "r", getattr(settings, "lora_rank", 0)))


def _taken_so_far(device: torch.device) -> float:
    """Return the trainer's peak memory, including the AdamW state that is yet to be allocated."""
    return 3 * torch.cuda.memory_allocated(device) / GB if device.type == "cuda" else 0


def device_options(cache_gb: float | None, device: torch.device, taken_gb: float | None) -> dict[str, Any]:
    if device.type != "cuda":
        # On a CPU, vLLM 0.32 crashes when it reads the prompt of a seeded request in several chunks.
        cache = int((cache_gb or 1) * GB)
        return {"kv_cache_memory_bytes": cache, "enforce_eager": True, "enable_chunked_prefill": False}
    options: dict[str, Any] = {"kv_cache_memory_bytes": cache_gb and int(cache_gb * GB)}
    if taken_gb is not None:
        total = torch.cuda.get_device_properties(device).total_memory / GB
        if (share := 1 - taken_gb / total - _SPARE_SHARE_OF_A_GPU) < 0.05:
            raise OffleashError(
                f"Training will hold {taken_gb:.0f} of the GPU's {total:.0f} GB, which leaves vLLM no room. "
                "Give --lora-rank or --sharded, or a --server on another GPU."
            )
        options |= {"enable_sleep_mode": True, "gpu_memory_utilization": round(share, 2)}
    return options


def gpu_groups(device: torch.device, size: int) -> list[dict[str, str]]:
    """Return each server's environment variables."""
    if device.type != "cuda":
        return [{}]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
    gpus = visible.split(",")[device.index or 0 :][: max(local_world_size(), size)]
    starts = range(0, max(1, len(gpus) - size + 1), size)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + size])} for start in starts]
