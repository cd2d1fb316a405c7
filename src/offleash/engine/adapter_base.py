"""Recording which base weights an adapter was trained on.

On any other weights the adapter would load without an error, and give a model that was never trained.
"""

import json
from pathlib import Path

from offleash.records.files import write_json
from offleash.records.run import run_holding, run_of

_RECORD, _CONFIG = "base_weights.json", "adapter_config.json"


def record_base_weights(adapter: Path, fingerprint: str | None) -> None:
    if fingerprint:
        (adapter / _RECORD).write_text(json.dumps({"fingerprint": fingerprint}))


def point_adapter_at(adapter: Path, base: Path, *, is_from_memory: bool = False) -> None:
    config = json.loads((adapter / _CONFIG).read_bytes()) | {"base_model_name_or_path": str(base)}
    if is_from_memory and "init_lora_weights" in config:
        config["init_lora_weights"] = True  # PiSSA and its kin have changed that base, and would do so again.
    write_json(adapter / _CONFIG, config)  # This replaces the file, which may be a hard link.


def kept_base(adapter: Path) -> Path | None:
    """Return the copy of the base model that the adapter's run keeps, even if the run has been moved."""
    run = run_holding(adapter)
    return run.base_folder if run and run.base_folder.is_dir() else None


def expected_base_weights(adapter: Path, base: str) -> str | None:
    """Return the fingerprint of the adapter's base, from its own record or from the run that holds it."""
    if (adapter / _RECORD).is_file():
        return str(json.loads((adapter / _RECORD).read_bytes())["fingerprint"])
    if (run := run_of(adapter)) is None or not Path(base).is_dir():
        return None
    start = run.config()["model"]
    # A run that started from another adapter has only a fingerprint of that adapter and its base together.
    named = [part for part in Path(start["name"]).parts if part != ".."]
    return str(start["weights"]) if named and list(Path(base).parts[-len(named) :]) == named else None
