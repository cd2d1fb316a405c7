"""Download what `make test-gpu` needs as wheels, for a Linux machine that has torch but no network.

The versions are those installed here. torch is left out, since it must suit that machine's CUDA.
On that machine:

    pip install --no-index --no-deps wheels/*.whl
    make test-gpu
"""

import argparse
import subprocess
import sys
from importlib.metadata import requires, version

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

TRL = "trl==1.20.0"
PLATFORMS = (
    "manylinux_2_28",
    "manylinux_2_27",
    "manylinux_2_24",
    "manylinux2014",
    "manylinux2010",
    "manylinux1",
)


def needed_by(roots: list[str], environment: dict[str, str]) -> set[str]:
    """Return the installed packages that these need, directly or not, on a machine with that environment."""
    found: set[tuple[str, str]] = set()
    waiting = [(root, "") for root in roots]
    while waiting:
        name, extra = entry = waiting.pop()
        if entry in found or name == "torch":
            continue
        found.add(entry)
        for needed in map(Requirement, requires(name) or ()):
            if needed.marker is None or needed.marker.evaluate(environment | {"extra": extra}):
                waiting += [(canonicalize_name(needed.name), each) for each in ("", *needed.extras)]
    return {name for name, _ in found} - {"offleash"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", default="3.12", help="That machine's version of Python.")
    parser.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"))
    parser.add_argument("--out", default="wheels")
    given = parser.parse_args()

    environment = {"python_version": given.python, "python_full_version": f"{given.python}.0"}
    environment |= {"platform_machine": given.machine, "platform_system": "Linux", "sys_platform": "linux"}
    pins = [
        f"{name}=={version(name)}"
        for name in sorted(needed_by(["offleash", "bitsandbytes", "pytest"], environment))
    ] + [TRL]
    target = [
        f"--python-version={given.python}",
        *(f"--platform={each}_{given.machine}" for each in PLATFORMS),
    ]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*download, *target, f"--dest={given.out}", *pins], check=True)
    print(f"{len(pins)} wheels are in {given.out}.")


if __name__ == "__main__":
    main()
