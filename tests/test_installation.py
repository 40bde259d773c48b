"""Installed outside the checkout, with nothing but what the package declares, `sandboxd run` works."""

import subprocess
import sys

import pytest

from lab.places import CHECKOUT
from tests.caller import KEY

pytestmark = pytest.mark.heavy

OFFLINE = ("--quiet", "--no-index", "--find-links", CHECKOUT / ".tools/wheels")


def call(*command):
    subprocess.run(command, check=True, env={"PATH": "/usr/bin:/bin", "PIP_CONFIG_FILE": "/dev/null"})


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(root, tmp_path, source):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    pip = tmp_path / "venv/bin/pip"
    if source == "wheel":
        call(pip, "wheel", *OFFLINE, "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
        [requirement] = tmp_path.glob("sandboxd-*.whl")
    else:
        root.on_host(f"git config --global safe.directory '*'; git clone -q {CHECKOUT} {tmp_path}/clone")
        requirement = f"git+file://{tmp_path}/clone"
    call(pip, "install", *OFFLINE, requirement)

    del root.environment["SANDBOXD_SOCKET"]
    root.environment |= {"SANDBOXD_STATE_DIR": str(tmp_path / "state"), "ANTHROPIC_API_KEY": KEY}
    command = f"{tmp_path}/venv/bin/sandboxd run --policy ../p.yaml -- sh -c 'echo $ANTHROPIC_BASE_URL > file'"
    assert root.on_host(f"echo 'llm: anthropic' > ../p.yaml; {command}; cat file").endswith("/anthropic\n")
