"""`make test-gpu` checks a device in under ten minutes, with no network and no pretrained weights.

It compares each fast path with the stock model, measures memory against the estimate, kills and resumes a run, and
times a random model of Qwen3-1.7B's shape. With `--device cpu` the same code runs at small sizes. Only new shapes
can fail by their time.
"""

import argparse
import copy
import gc
import importlib.util
import os
import random
import sys
import tempfile
import time
import traceback
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import families
import peaks
import resuming
import step
import stock
import tape
import tiny
import torch
import transformers
from rivals import apart, print_table
from tokenizers import Tokenizer, models, pre_tokenizers

import offleash
from offleash.engine.devices import GB, predictable_kernels
from offleash.engine.distributed.placement import Replicas
from offleash.engine.learner import Learner
from offleash.engine.memory import Shape, Training, estimate, tokens_in_a_pass, with_headroom
from offleash.engine.packing import Continuation
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.engine.sampling.decoders import screened_cuda_graph
from offleash.engine.sampling.fast import FastSampler
from offleash.engine.sampling.selfcheck import choose_sampler, fast_sampler_obstacle
from offleash.engine.selfcheck import compile_update, make_policy
from offleash.engine.terms import LogLikelihood, Term


@dataclass(frozen=True)
class Sizes:
    config: object
    work: step.Work
    long_prompts: tuple[int, int, int]
    """This is a prompt's tokens, its replies, and their tokens."""
    long_replies: tuple[int, int, int]


def sizes_for(device):
    if device == "cuda":
        return Sizes(
            families.real_config("Qwen3-1.7B"), step.Work(8, 256, 8, 256), (8192, 16, 256), (512, 2, 8192)
        )
    config = tiny.model("qwen3", hidden_size=64, intermediate_size=192, num_hidden_layers=16).config
    return Sizes(config, step.Work(2, 16, 4, 8), (1024, 16, 32), (64, 2, 1024))


def random_model(config, device, dtype):
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype).eval()


def capture_on(device):
    return screened_cuda_graph if device == "cuda" else tape.capture


def equals_stock(name, device):
    make = families.model if name in families.TINY else tiny.model
    policy, plain_path_reason = make_policy(make(name).to(device))
    assert plain_path_reason is None or name == "qwen3_5", plain_path_reason
    stock.assert_samples_match(policy, make(name))
    stock.assert_gradients_match(policy, make(name))
    note = choose_sampler(policy, (), 2**20)[1]
    return f"{type(policy).__name__}. {note or ''}"


def graphs_equal_stock(device):
    policy, _ = make_policy(tiny.model("qwen3").to(device))
    assert (obstacle := fast_sampler_obstacle(policy, capture=capture_on(device))) is None, obstacle
    stock.assert_samples_match(
        policy, tiny.model("qwen3"), FastSampler(policy, range(8), 60_000, capture_on(device))
    )
    return "CUDA graphs" if device == "cuda" else "A replayed tape of operations"


def gap_from_float32(model, precision, *, compiles=False):
    """Return the mean gap of the sampler's and the learner's log-probabilities from the stock model's in float32."""
    policy, plain_path_reason = make_policy(model.to(precision).requires_grad_(False), precision)
    make, note = choose_sampler(policy, (), None, compiles=compiles)
    assert plain_path_reason is None and note is None, plain_path_reason or note
    requests = [
        Request(tiny.words(20 + 9 * (seed // 2), random.Random(seed // 2)), seed) for seed in range(4)
    ]
    completions = list(make(policy).sample(requests, SamplingParams(40)))
    replies = [Continuation.whole(each.request.prompt, tuple(each.ids)) for each in completions]
    scored = Learner(Replicas(policy, precision=precision)).score(replies)
    model.float().set_attn_implementation("sdpa")
    with model.device:
        truth = torch.cat([tiny.ordinary_logprobs(model, each.prompt, each.ids) for each in replies]).cpu()
    of_sampler = (torch.tensor([each.logprobs for each in completions]).flatten() - truth).abs().mean()
    of_learner = (torch.cat([scored[each] for each in replies]) - truth).abs().mean()
    assert max(of_sampler, of_learner) < 0.1, (of_sampler, of_learner)
    return f"Sampler {of_sampler:.3f}, learner {of_learner:.3f} nats a token"


def of_a_real_size(sizes, device, precision, **options):
    return gap_from_float32(random_model(sizes.config, device, torch.bfloat16), precision, **options)


def with_large_biases(device):
    policy, _ = make_policy(families.qwen2_with_large_biases().to(device, torch.bfloat16), torch.bfloat16)
    assert (obstacle := fast_sampler_obstacle(policy)) is None, obstacle
    return gap_from_float32(families.qwen2_with_large_biases().to(device), torch.bfloat16)


def compiled_update(sizes, device):
    policy, _ = make_policy(random_model(sizes.config, device, torch.bfloat16), torch.bfloat16)
    Replicas(policy, precision=torch.bfloat16)
    assert (obstacle := compile_update(policy)) is None, obstacle
    return "The gradient of eager code"


def uneven_lengths(sizes, device):
    """A kernel that plans each shape makes the first sight of a batch far slower than the second."""
    dtype, generator = torch.bfloat16 if device == "cuda" else torch.float32, random.Random(0)
    policy, _ = make_policy(random_model(sizes.config, device, dtype), dtype)
    learner, work = Learner(Replicas(policy, precision=dtype), batch_tokens=8192), sizes.work
    sampler = choose_sampler(policy, (), None)[0](policy)

    def seconds(requests):
        start = time.perf_counter()
        replies = list(sampler.sample(requests, SamplingParams(work.new_tokens)))
        rollouts = (tiny.rollout(str(at), each.request.prompt, each.ids) for at, each in enumerate(replies))
        learner.step([Term(each, LogLikelihood(), 1.0, each.length) for each in rollouts], 0.0)
        return time.perf_counter() - start

    times = []
    for _ in range(4):
        prompts = [
            tiny.words(generator.randint(2, work.prompt_tokens), generator) for _ in range(work.prompts)
        ]
        requests = [
            Request(prompt, seed, generator.randint(1, work.new_tokens))
            for prompt in prompts
            for seed in range(work.group)
        ]
        times.append((seconds(requests), seconds(requests)))
    new, again = map(fmean, zip(*times[1:], strict=True))
    found = f"A step takes {new:.2f} s with new shapes, and {again:.2f} s with the same again"
    assert device == "cpu" or new < 1.5 * again + 0.5, found
    return found


def trains(device, folder, **flags):
    model = tiny.save(
        folder / "wide", "qwen3", hidden_size=128, intermediate_size=256, initializer_range=0.05
    )
    options = (
        small_run(model, device) | {"steps": 20, "lr": 5e-3, "save_every": None, "group_size": 8} | flags
    )
    rows = offleash.train("grpo", **options, out=folder / "-".join(flags)).metrics
    gap = max(row.get("sampling/sampling_logp_difference/mean") or 0 for row in rows)
    first, last = (fmean(row["accuracy"] for row in part) for part in (rows[:2], rows[-4:]))
    assert gap < 0.03 and last > max(first, 0.8), (gap, first, last)
    return f"Accuracy {first:.0%} to {last:.0%}. The sampler is within {gap:.3f} nats of the learner"


def memory_against_estimate(sizes, work, device):
    (prompt_tokens, group, reply), generator = work, random.Random(0)
    dtype, budget = (torch.bfloat16, 8192) if device == "cuda" else (torch.float32, 512)
    shape, prompt = Shape.of(sizes.config), tiny.words(prompt_tokens, generator)
    training = Training(tokens=tokens_in_a_pass(shape, budget, 1, group, prompt_tokens, reply))
    memory = estimate(shape, dtype, training, 0)
    expected, bound = memory.peak, with_headroom(memory, shape, 0).peak
    policy, _ = make_policy(random_model(sizes.config, device, dtype), dtype)
    learner = Learner(Replicas(policy, precision=dtype), batch_tokens=budget)
    rollouts = [tiny.rollout(str(index), prompt, tiny.words(reply, generator)) for index in range(group)]
    terms = [Term(rollout, LogLikelihood(), 1.0, reply) for rollout in rollouts]
    # This allocates the optimiser's state.
    learner.step([Term(tiny.rollout(), LogLikelihood(), 1.0, 1)], 1e-6)
    if device == "cuda":
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        learner.step(terms, 1e-6)
        measured, reserved = torch.cuda.max_memory_allocated() / GB, torch.cuda.max_memory_reserved() / GB
        assert reserved <= bound, f"the upper bound is {bound:.3g} GB, and torch reserved {reserved:.3g}"
    else:
        with peaks.Peak() as update:
            learner.step(terms, 1e-6)
        measured = (4 * 3 * shape.parameters + update.peak) / GB
    assert abs(expected / measured - 1) < 0.15, f"estimated {expected:.3g} GB, measured {measured:.3g}"
    return f"Estimated {expected:.3g} GB, measured {measured:.3g}"


def small_run(model, device):
    return {
        "model": model,
        "data": [{"prompt": f"{n}+1", "answer": str(n + 1)} for n in range(20)],
        "verifier": tiny.has_digit,
        "device": device,
        "quiet": True,
        "no_eval": True,
        "save_every": 1,
        "lr": 1e-3,
        "steps": 4,
        "prompts_per_step": 3,
        "group_size": 4,
        "max_new_tokens": 6,
    }


def kills_and_resumes(device, folder):
    options = small_run(tiny.save(folder / "tiny", "qwen3"), device)
    resuming.kill_during(
        "grpo", options | {"out": folder / "killed"}, "offleash.engine.learner:scoring_passes", 6
    )
    assert 0 < len(tiny.rows(folder / "killed" / "metrics.jsonl")) < 4
    runs = [offleash.train("grpo", **options, out=folder / name).run for name in ("killed", "unbroken")]
    if resuming.contents(runs[0]) == resuming.contents(runs[1]):
        return "Equal to an unbroken run, byte for byte"
    # A GPU adds gradients up in no fixed order.
    assert device == "cuda"
    texts = [[row["text"] for row in tiny.rows(run / "rollouts.jsonl")] for run in runs]
    assert texts[0] == texts[1]
    return "The same rollouts as an unbroken run, with other rounding"


def save_timed_model(sizes, device, folder):
    """Save a random model that never stops early, whose tokens are the words that the benchmarks' prompts use."""
    sizes.config.vocab_size = max(sizes.config.vocab_size, 9000)
    letters = str.maketrans("0123456789", "abcdefghij")
    words = {f" {token}".translate(letters): token for token in range(sizes.config.vocab_size)}
    end = sizes.config.vocab_size  # This is past the logits, so it is never sampled.
    core = Tokenizer(models.WordLevel(words | {"<end>": end}, unk_token=" a"))
    core.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_next")
    core.decoder = tiny.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token=" a")
    model = random_model(sizes.config, device, torch.bfloat16)
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def plain_step(folder, work, device):
    """Return the seconds that `transformers` takes to sample, and for a whole step of the policy gradient."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    prompts = torch.randint(1000, 9000, (work.prompts, work.prompt_tokens), device=device)
    prompts = prompts.repeat_interleave(work.group, 0)
    mixed = partial(torch.autocast, device, torch.bfloat16, enabled=device == "cuda")

    def now():
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    for tokens in (2, work.new_tokens):  # The first round warms up.
        start = now()
        with mixed():
            asked = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens, "pad_token_id": 0}
            ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), **asked)
        sampled = now()
        for rows in ids.split(work.group):
            with mixed():
                logits = model(rows[:, :-1], logits_to_keep=tokens, use_cache=False).logits
            torch.nn.functional.cross_entropy(
                logits.float().flatten(0, 1), rows[:, -tokens:].flatten()
            ).backward()
        optimiser.step()
        optimiser.zero_grad()
    return sampled - start, now() - start


def speed(sizes, device, folder):
    save_timed_model(sizes, device, folder)
    sampling, whole = plain_step(folder, sizes.work, device)
    release_memory()
    shared = {"model": str(folder), "sizes": asdict(sizes.work), "device": device, "steps": 3}
    ours = step.run_offleash(**shared, precision=None)
    seconds = median(ours["seconds"])
    lines = [
        f"A step takes {seconds:.2f} s, of which sampling {fmean(ours['sampling']):.2f} s",
        f"Against `transformers` the step is {whole / seconds:.2f}× as fast, "
        f"and sampling {sampling / fmean(ours['sampling']):.2f}×",
    ]
    if importlib.util.find_spec("trl"):
        release_memory()
        precision = "bfloat16" if device == "cuda" else "float32"
        of_trl = apart(step.run_trl, **shared, precision=precision, rows=sizes.work.group)
        assert of_trl, "TRL failed"
        lines.append(f"Against TRL the step is {median(of_trl['seconds']) / seconds:.2f}× as fast")
    return ". ".join(lines)


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def checks(device, folder):
    sizes = sizes_for(device)
    for name in ("qwen3", "gemma2", *families.TINY):
        yield f"Samples and gradients of {name}", partial(equals_stock, name, device)
    yield "Decode steps of fixed shapes", partial(graphs_equal_stock, device)
    yield "bfloat16 against float32", partial(of_a_real_size, sizes, device, torch.bfloat16)
    yield "float16 against float32", partial(of_a_real_size, sizes, device, torch.float16)
    yield "A Qwen2 with large biases", partial(with_large_biases, device)
    yield (
        "The compiled layer, in sampling",
        partial(of_a_real_size, sizes, device, torch.bfloat16, compiles=True),
    )
    yield "The compiled layer, in the update", partial(compiled_update, sizes, device)
    yield "Training in float16", partial(trains, device, folder, precision="float16")
    yield "QLoRA", partial(trains, device, folder, load_in_4bit=True, precision="float16")
    yield "Uneven lengths", partial(uneven_lengths, sizes, device)
    yield "Memory with long prompts", partial(memory_against_estimate, sizes, sizes.long_prompts, device)
    yield "Memory with long replies", partial(memory_against_estimate, sizes, sizes.long_replies, device)
    yield "Kill and resume", partial(kills_and_resumes, device, folder)
    yield "Speed", partial(speed, sizes, device, folder / "timed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. `make test-gpu DEVICE=cpu` runs the same checks at small sizes.")
    rows = []
    with tempfile.TemporaryDirectory() as folder, predictable_kernels():
        for name, check in checks(device, Path(folder)):
            start = time.monotonic()
            try:
                outcome = "ok", check().strip()
            except Exception as error:  # Time on a GPU is dear, so the other checks still run.
                traceback.print_exc()
                outcome = "FAILED", f"{type(error).__name__}: {error}".splitlines()[0][:200]
            rows.append((name, *outcome, f"{time.monotonic() - start:.0f}"))
            release_memory()
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"\n{hardware}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print_table(("Check", "Result", "Found", "Seconds"), rows)
    sys.exit(any(row[1] == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
