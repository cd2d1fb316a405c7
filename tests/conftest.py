import gc
import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import chromium
import pytest

# Tests download nothing.
os.environ.update(
    HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1"
)

gc.set_threshold(100_000)  # Each full collection searches all of torch's objects.

# Under nohup or in a script's background job these are ignored, and every process that a test starts would
# inherit that and outlive the signal that the test sends it.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def lab_model(tmp_path_factory):
    """The folder of lab:countdown's model. For the rest of the tests, that name means one pretrained briefly."""
    from offleash.lab import models
    from offleash.lab.worlds import WORLDS

    world = WORLDS["lab:countdown"]
    brief = replace(world, pretraining=replace(world.pretraining, width=48, layers=2, steps=500, batch=64))
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    cache = partial(models.cached_assets_path, assets_dir=shared / "assets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(WORLDS, world.name, brief)
        patch.setattr(models, "cached_assets_path", cache)
        yield models.cached_model(brief, print, lambda *_: None)


@pytest.fixture
def problems_file(tmp_path):
    import tiny

    return tiny.write_rows(
        tmp_path / "problems.jsonl", [{"prompt": f"{n}+1", "answer": str(n + 1)} for n in range(20)]
    )


@pytest.fixture
def options(model_folder, problems_file, tmp_path):
    """For a small run in which most groups are useful."""
    import tiny

    return {
        "model": model_folder,
        "data": problems_file,
        "out": tmp_path / "run",
        "verifier": tiny.has_digit,
        "device": "cpu",
        "steps": 3,
        "prompts_per_step": 3,
        "group_size": 4,
        "max_new_tokens": 6,
        "lr": 1e-2,
        "eval_samples": 2,
        "drift_prompts": "none",
    }


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def browser():
    if chromium.PROGRAM is None:
        missing("needs Chromium on the PATH")
    return chromium.opened


@pytest.fixture
def llama_server():
    import llama

    if llama.PROGRAM is None:
        missing("needs llama.cpp's llama-server on the PATH")
    return llama.serving


@pytest.fixture
def hub_model():
    """The folder of a model that has been downloaded before."""
    from transformers.utils.hub import cached_file

    def folder(name):
        try:
            return Path(cached_file(name, "model.safetensors")).parent
        except OSError:
            missing(f"needs {name} in Hugging Face's cache, as `make demo` leaves it")

    return folder


@pytest.fixture(scope="session")
def sandbox():
    from offleash import OffleashError
    from offleash.sandbox.process import Sandbox

    try:
        Sandbox().check()
    except OffleashError as error:
        missing(str(error))
    return Sandbox()


@pytest.fixture(params=["bubblewrap", "old bubblewrap", "landlock"])
def each_sandbox(request, sandbox, monkeypatch):
    """Put the sandbox in each of its forms, and give that form's name."""
    from offleash import OffleashError
    from offleash.sandbox import bubblewrap, process

    form = process.under_landlock if request.param == "landlock" else process.in_namespaces
    monkeypatch.setattr(process, "_forms", [form])
    if request.param == "old bubblewrap":
        monkeypatch.setattr(bubblewrap, "_is_recent", lambda _: False)
    try:
        sandbox.check()
    except OffleashError as error:
        # No package can give a kernel Landlock.
        (pytest.skip if "Landlock" in str(error) else missing)(str(error))
    return request.param


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Gives its exit status, standard output and standard error."""
    from offleash.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def imported_by():
    """The top-level modules that a command imports, in a process of its own."""

    def run(*arguments):
        program = "import sys; from offleash.cli.main import main; assert main(sys.argv[1:]) == 0; print(*sys.modules)"
        done = subprocess.run(
            [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True, check=True
        )
        return set(done.stdout.splitlines()[-1].split())

    return run
