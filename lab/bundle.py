"""The bundle that tests install."""

import re
import subprocess
from pathlib import Path

from lab.places import CHECKOUT


def find_bundle() -> Path:
    if not (CHECKOUT / ".tools/bundle/done").exists():
        raise RuntimeError("there is no bundle: run `make .tools/bundle/done`")
    [bundle] = CHECKOUT.glob(".tools/bundle/*.tar.gz")
    return bundle


def unpack(bundle: Path, directory: Path, *options: str) -> Path:
    """As someone whose umask shares nothing."""
    directory.mkdir()
    command = ["tar", "-xf", bundle, "-C", directory, "--strip-components=1", "--no-same-permissions", *options]
    subprocess.run(command, check=True, umask=0o077)
    return directory


def relabel(directory: Path, version: str) -> None:
    """Makes an unpacked bundle that of another release."""
    for name in ("bundle.json", "packages/sandboxd/__init__.py"):
        text = (directory / name).read_text()
        (directory / name).write_text(re.sub(r'(version(?:":|__ =) ")[^"]+', rf"\g<1>{version}", text))
