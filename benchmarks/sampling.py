"""Time sampling from SmolLM2-135M on a CPU, beside vLLM, llama.cpp and transformers.

Prompts of 80 tokens come in groups of 8. Each rollout's length is drawn beforehand from a log-normal distribution,
and no sampler is told to order its work by that. All sample the whole distribution at temperature 1, on every
core. Loading and a first small batch are not timed. Offleash runs as in a training run of the default length: it
is compiled, and prepares its weights anew for each job, as it must after a step. The peers run in float32 and, on a
processor with units for it, in bfloat16 too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from floors import floors_for, this_processor
from rivals import (
    PRECISIONS,
    add_offleash_flags,
    apart,
    print_table,
    random_prompts,
    required,
    save_endless_model,
)

PROMPT_TOKENS, GROUP, LONGEST = 80, 8, 128
Job = list[tuple[list[int], int]]
"""A job lists each rollout's prompt and length."""


def lengths_for(counts: list[int]) -> list[list[int]]:
    random = Random(0)
    return [[min(LONGEST, round(random.lognormvariate(3.7, 0.7))) for _ in range(count)] for count in counts]


def timed(model: str, counts: list[int], sample: Callable[[Job], list[int]]) -> list[float]:
    """Return the tokens a second for each number of rollouts. `sample` returns its completions' lengths."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    # No two jobs share a prompt, so a cache cannot carry over.
    prompts = map(tokenizer.encode, random_prompts(tokenizer, 1 + sum(counts) // GROUP, PROMPT_TOKENS))
    sample([(next(prompts), 8)] * GROUP)
    rates = []
    for lengths in lengths_for(counts):
        groups = [next(prompts) for _ in range(len(lengths) // GROUP)]
        started = time.perf_counter()
        made = sample([(groups[index // GROUP], length) for index, length in enumerate(lengths)])
        rates.append(sum(lengths) / (time.perf_counter() - started))
        assert made == lengths, "the arms must do equal work"
    return rates


def with_offleash(model: str, counts: list[int], precision: str | None) -> dict[str, Any]:
    from offleash.engine.sampling.base import Request, SamplingParams
    from offleash.loading.engines import run_once, start_engine
    from offleash.loading.locating import locate_model
    from offleash.plan.eval_defaults import with_defaults
    from offleash.processes import claim_process
    from offleash.reports.progress import TerminalProgress
    from offleash.settings import EvalSettings, read_settings

    # The settings must name problems and a file, though the engine uses neither.
    options = {"model": model, "data": [{"prompt": "?"}], "out": "unused.jsonl", "max_new_tokens": LONGEST}
    progress, sampling = TerminalProgress(quiet=True), SamplingParams(LONGEST)
    source = replace(locate_model(model, None, None, progress), end_ids=())  # The job sets each length.
    options |= {"device": "cpu", "precision": precision, "torch_compile": True}
    given = read_settings(EvalSettings, None, options)
    settings = with_defaults(given, source, None, {})

    def program(workers: Any) -> list[float]:
        engine = start_engine(workers, source, settings, progress)

        def sample(job: Job) -> list[int]:
            # Like a training step, each call makes its own copy of the weights.
            requests = [Request(tuple(prompt), seed, length) for seed, (prompt, length) in enumerate(job)]
            return [len(completion.ids) for completion in engine.sampler.sample(requests, sampling)]

        return timed(model, counts, sample)

    claim_process()  # The command line does this too.
    return {"rates": run_once(program), "precision": settings.precision}


def with_transformers(model: str, counts: list[int], precision: str, rows: int) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, precision))

    def sample(job: Job) -> list[int]:
        made = []
        for start in range(0, len(job), rows):
            prompts, lengths = zip(*job[start : start + rows], strict=True)
            ids = torch.tensor(prompts)
            output = loaded.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=max(lengths), do_sample=True, top_k=0
            )
            made += [len(row[PROMPT_TOKENS:][:length]) for row, length in zip(output, lengths, strict=True)]
        return made

    return timed(model, counts, sample)


def with_vllm(model: str, counts: list[int], precision: str, eager: bool) -> list[float]:
    os.environ.update(
        VLLM_CPU_KVCACHE_SPACE="4",
        VLLM_CPU_NUM_OF_RESERVED_CPU="0",  # It would otherwise keep a core for its server.
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        dtype=precision,
        enforce_eager=eager,
        max_model_len=PROMPT_TOKENS + LONGEST + 1,
        max_num_seqs=max(counts),
        enable_prefix_caching=True,
        generation_config="vllm",
    )

    def sample(job: Job) -> list[int]:
        results = engine.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in job],
            [SamplingParams(max_tokens=length, ignore_eos=True, detokenize=False) for _, length in job],
            use_tqdm=False,
        )
        return [len(result.outputs[0].token_ids) for result in results]

    return timed(model, counts, sample)


def with_llama_cpp(model: str, counts: list[int], precision: str, slots: int) -> list[float]:
    """Time llama.cpp with weights of that precision and its usual float16 KV cache."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import llama

    import offleash
    from offleash.servers.llama_cpp import NO_PARSER

    kind = {"float32": "F32", "bfloat16": "BF16"}[precision]
    half, file = Path(model, "F16.gguf"), Path(model, f"{kind}.gguf")
    if not half.exists():
        offleash.export(model, format="gguf", out=half)
    if not file.exists():
        subprocess.run(["llama-quantize", half, file, kind], check=True, capture_output=True)
    flags = f"-t {os.cpu_count()} -np {slots} -c {256 * slots} --kv-unified --cache-ram 0 --flash-attn on"
    with llama.started(file, *flags.split(), timeout=None) as client:

        def complete(prompt: list[int], length: int) -> Any:
            how = {"n_predict": length, "ignore_eos": True, "samplers": ["temperature"], "temperature": 1}
            reply = client.post("/completion", json={"prompt": prompt, "chat_parser": NO_PARSER, **how})
            return reply.json()["tokens_predicted"]

        def sample(job: Job) -> list[int]:
            with ThreadPoolExecutor(slots) as pool:
                return list(pool.map(complete, *zip(*job, strict=True)))

        return timed(model, counts, sample)


ARMS: dict[str, tuple[Any, dict[str, Any]]] = {
    "vllm-eager": (with_vllm, {"eager": True}),
    "vllm-compiled": (with_vllm, {"eager": False}),
    **{f"llama.cpp-{slots}": (with_llama_cpp, {"slots": slots}) for slots in (8, 16, 32, 64)},
    **{f"transformers-{rows}": (with_transformers, {"rows": rows}) for rows in (32, 128)},
}


def compare(model: str, given: argparse.Namespace) -> None:
    counts = given.rollouts
    time_offleash = partial(required, with_offleash, model=model, counts=counts, precision=given.precision)
    ours, rows = [time_offleash()], []
    # For each peer and number of rollouts, this lists each arm's rate, Offleash's speed-up and the arm's name.
    found: dict[tuple[str, int], list[tuple[float, float, str]]] = {}
    for arm, precision in product(given.arms, given.peer_precisions):
        function, options = ARMS[arm]
        python = given.vllm_python if function is with_vllm else sys.executable
        theirs = apart(function, python, model=model, counts=counts, precision=precision, **options)
        cells = ["failed"] * len(counts)
        if theirs:
            # A shared machine's speed drifts, so each arm has Offleash before it and after it.
            ours.append(time_offleash())
            for index, rate in enumerate(theirs):
                before, after = (each["rates"][index] for each in ours[-2:])
                speed_up = (before + after) / 2 / rate
                cells[index] = f"{rate:.0f} against {before:.0f} and {after:.0f}: {speed_up:.2f}×"
                peer = arm.partition("-")[0]
                found.setdefault((peer, counts[index]), []).append((rate, speed_up, f"{arm} in {precision}"))
        rows.append([arm, precision, *cells])
        print(*rows[-1], file=sys.stderr)
    print_table(["Arm", "Precision", *(f"{count} rollouts, tokens a second" for count in counts)], rows)
    for (peer, count), arms in found.items():
        _, speed_up, arm = max(arms)
        print(f"With {count} rollouts, Offleash is {speed_up:.2f}× as fast as {peer}'s fastest arm, {arm}.")
    floors = floors_for(model, ours[0]["precision"])
    for index, lengths in enumerate(lengths_for(counts)):
        rate, prompts = fmean(each["rates"][index] for each in ours), len(lengths) // GROUP
        floor = partial(floors.sampling, prompts, prompts * PROMPT_TOKENS, lengths)
        print(
            f"Offleash samples {len(lengths)} rollouts at {rate:.0f} tokens a second, "
            f"in {floors.distance(sum(lengths) / rate, floor)}."
        )
    print(floors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", default=sys.executable, help="A Python that has vLLM for CPUs.")
    parser.add_argument("--arms", nargs="*", default=list(ARMS), choices=ARMS, help="By rows in a batch.")
    parser.add_argument("--rollouts", nargs="+", type=int, default=[32, 256], help="Multiples of 8.")
    parser.add_argument(
        "--peer-precisions", nargs="+", choices=PRECISIONS, help="Default: those that suit the processor."
    )
    add_offleash_flags(parser, baseline=False)
    given = parser.parse_args()
    print(processor := this_processor(), flush=True)
    given.peer_precisions = given.peer_precisions or processor.precisions
    with tempfile.TemporaryDirectory() as folder:
        apart(save_endless_model, size="135M", folder=folder)
        compare(folder, given)
