"""Recording which base weights an adapter was trained on.

On any other weights the adapter would load without an error, and give a model that was never trained.
"""

import json
from pathlib import Path
from typing import Any

from offleash.records.files import write_json
from offleash.records.run import RunFolder, run_holding, run_of

_RECORD, _CONFIG = "base_weights.json", "adapter_config.json"


def record_base_weights(adapter: Path, fingerprint: str | None, in_4bit: bool = False) -> None:
    if fingerprint:
        record = {"fingerprint": fingerprint} | ({"load_in_4bit": True} if in_4bit else {})
        (adapter / _RECORD).write_text(json.dumps(record))


def was_trained_in_4bit(adapter: Path) -> bool:
    return (adapter / _RECORD).is_file() and bool(
        json.loads((adapter / _RECORD).read_bytes()).get("load_in_4bit")
    )


def point_adapter_at(adapter: Path, base: Path) -> None:
    _update_config(adapter, base_model_name_or_path=str(base))


def point_at_kept_base(adapter: Path, run: RunFolder) -> None:
    """Make the adapter load the run's own copy of its base, if the run keeps one."""
    if not run.base_folder.is_dir():
        return
    point_adapter_at(adapter, run.base_folder.resolve())
    if run.config().changed_in_memory and "init_lora_weights" in _config_of(adapter):
        _update_config(adapter, init_lora_weights=True)  # PiSSA and its kin would change that base again.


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
    start = run.config().model
    # A run that started from another adapter has only a fingerprint of that adapter and its base together.
    named = [part for part in Path(start.name).parts if part != ".."]
    return start.weights if named and list(Path(base).parts[-len(named) :]) == named else None


def _config_of(adapter: Path) -> dict[str, Any]:
    return dict(json.loads((adapter / _CONFIG).read_bytes()))


def _update_config(adapter: Path, **values: Any) -> None:
    write_json(
        adapter / _CONFIG, _config_of(adapter) | values
    )  # This replaces the file, which may be a hard link.
