"""`python -m fuzz DIRECTORY [--seconds N] [TARGET...]`: each target in turn, in a process of its own."""

import argparse
import pkgutil
import subprocess
import sys
from pathlib import Path

from fuzz import targets
from lab.places import scratch

NAMES = [*(module.name for module in pkgutil.iter_modules(targets.__path__)), "api"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make fuzz")
    parser.add_argument("directory", type=Path, help="keeps each target's corpus, log and findings")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("names", nargs="*", metavar="TARGET", help=", ".join(NAMES))
    given = parser.parse_intermixed_args()
    if unknown := {*given.names} - {*NAMES}:
        parser.error(f"there is no target {min(unknown)}; choose from {', '.join(NAMES)}")
    scratch()  # only in the lab
    return max(_run(name, given.directory / name, given.seconds) for name in given.names or NAMES)


def _run(name: str, directory: Path, seconds: int) -> int:
    directory.mkdir(parents=True, exist_ok=True)
    arguments = ["fuzz.api"] if name == "api" else ["fuzz.engine", name, directory]
    with open(directory / "log", "w") as log:
        status = subprocess.run([sys.executable, "-B", "-m", *arguments, str(seconds)], stderr=log).returncode
    if status:
        print(f"{name}: failed; see {log.name}", flush=True)
    return int(bool(status))


if __name__ == "__main__":
    sys.exit(main())
