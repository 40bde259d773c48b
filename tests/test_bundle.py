"""The bundle, installed where systemd does not run: in the lab's own /usr/local, /var/lib and /etc."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from lab.bundle import find_bundle, relabel, unpack
from lab.places import CHECKOUT, scratch
from tests.caller import ALICE

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]

COMMAND, TOP = "/usr/local/bin/sandboxd", Path("/usr/local/lib/sandboxd")
CONFIG, STATE = Path("/etc/sandboxd/config.yaml"), Path("/var/lib/sandboxd")
SETUP = TOP / "current/bin/sandboxd-setup"
AS_ALICE = ("setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups")


@pytest.fixture
def machine(etc, tmp_path):
    scratch()  # refuses outside the lab
    packages = Path("/var/lib/dpkg/status").read_bytes()  # make asks what is installed
    with ExitStack() as undo:
        for place in ("/usr/local", "/var/lib"):
            (own := tmp_path / Path(place).name).mkdir()
            subprocess.run(["mount", "--bind", own, place], check=True)
            undo.callback(subprocess.run, ["umount", "--lazy", place], check=True)
        Path("/var/lib/dpkg").mkdir()
        Path("/var/lib/dpkg/status").write_bytes(packages)
        yield


@pytest.fixture
def bundle(machine, tmp_path):
    return unpack(find_bundle(), tmp_path / "bundle")


def attempt(*command, cwd="/", **variables):
    """Returns its status and all that it printed."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=cwd, env={"PATH": "/usr/bin:/bin", **variables}, umask=0o077, **options)
    assert "Traceback" not in done.stdout
    return done.returncode, done.stdout


def succeed(*command, **options):
    status, said = attempt(*command, **options)
    assert status == 0, said
    return said


def versions():
    return {tree.name for tree in (TOP / "versions").iterdir()}


def test_install_upgrade_and_uninstall(bundle, root):
    assert "systemd is not running" in succeed(bundle / "install")
    assert os.path.islink("/etc/systemd/system/multi-user.target.wants/sandboxd.service")
    assert (CONFIG.stat().st_mode & 0o777, "\nsandboxd:" in Path("/etc/group").read_text()) == (0o600, True)
    assert (
        succeed("find", TOP / "versions", "!", "-type", "l", "(", "!", "-perm", "-o=r", "-o", "-perm", "/go=w", ")")
        == ""
    )
    assert CONFIG.with_name("environment").stat().st_mode & 0o777 == 0o600
    loaded = succeed(*AS_ALICE, TOP / "current/bin/python", "-Iv", COMMAND, "--version")
    assert "/sandboxd/cli/__pycache__/commands" in loaded and "stale" not in loaded

    for link in ("/usr/local/share/bash*/*/sandboxd", "/usr/local/share/zsh/*/_sandboxd", "/etc/fish/*/sandboxd.fish"):
        assert "_SANDBOXD_COMPLETE" in succeed(*AS_ALICE, "sh", "-c", f"cat {link}")

    [first] = versions()
    CONFIG.write_text(settings := "ecosystems: {company: [git.corp.test]}\n")
    command = [COMMAND, "run", "--", "sh", "-c", "echo ready; cat > file"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"PATH": "/usr/bin"}}
    with subprocess.Popen(command, cwd=root.workspace, **options) as client:
        assert client.stdout.readline() == b"ready\n"
        relabel(bundle, "99.0.0")
        succeed(bundle / "install")
        assert ("99.0.0" in succeed(COMMAND, "--version"), first in versions()) == (True, True)
        assert "still in use by process" in attempt(SETUP, "uninstall")[1]
        client.communicate(b"typed")
    assert (client.returncode, (root.workspace / "file").read_text()) == (0, "typed")
    succeed(SETUP, "prune")
    assert (len(versions()), first in versions(), CONFIG.read_text()) == (1, False, settings)
    [run] = json.loads(succeed(COMMAND, "ps", "--all", "--json"))

    succeed("make", "uninstall", cwd=CHECKOUT)
    assert succeed("find", "/usr/local", "/etc/systemd", "-name", "*sandboxd*") == ""
    assert CONFIG.exists() and (STATE / "runs/0" / run["id"]).exists()
    succeed("make", "uninstall", "PURGE=1", cwd=CHECKOUT)
    assert (CONFIG.parent.exists(), STATE.exists(), "sandboxd" in Path("/etc/group").read_text()) == (False,) * 3


def test_our_awf_wins_over_one_that_a_job_installs(bundle, root, tmp_path):
    ours, theirs = "(sandboxd)", "#!/bin/sh\necho theirs\n"
    secure_path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    (awf := Path("/usr/local/bin/awf")).parent.mkdir()
    awf.write_text(theirs)
    assert "is now /usr/local/bin/awf.displaced" in succeed(bundle / "install")
    assert ours in succeed(*AS_ALICE, awf, "--version")
    assert os.path.islink("/etc/systemd/system/paths.target.wants/sandboxd-awf.path")
    said = succeed(awf, "--", "echo jailed", cwd=root.workspace, TMPDIR=str(root.top))
    assert said == "jailed\nProcess exiting with code: 0\n"

    awf.write_text(theirs)  # in place, as its installer does
    assert succeed(awf, "--version") == "theirs\n"
    assert ours in succeed("awf", "--version", PATH=secure_path)
    succeed(SETUP, "claim-awf")
    assert ours in succeed(awf, "--version")

    succeed("install", "-D", awf.with_name("awf.displaced"), root.home / ".local/bin/awf")  # as it does without sudo
    step = {"PATH": f"{root.home}/.local/bin:{secure_path}"}
    assert succeed("bash", "-c", "env awf --version", **step) == "theirs\n"
    Path("/etc/systemd/system/actions.runner.acme.one.service").write_text("[Service]\n")
    Path("/etc/systemd/system/actions.runner.acme.two.service").write_text("[Service]\nEnvironment=BASH_ENV=/own\n")
    succeed("/usr/local/lib/systemd/system-generators/sandboxd-awf", tmp_path / "generated")
    [added] = (tmp_path / "generated").glob("*/*.conf")
    assert added.parent.name == "actions.runner.acme.one.service.d"
    step["BASH_ENV"] = added.read_text().removeprefix("[Service]\nEnvironment=BASH_ENV=").strip()
    assert ours in succeed("bash", "-c", "env awf --version", **step)

    succeed(SETUP, "uninstall")
    assert (succeed("find", "/usr/local", "-name", "*awf*"), awf.read_text()) == (f"{awf}\n", theirs)


def test_a_broken_bundle_leaves_the_old_version(bundle):
    succeed(bundle / "install")
    before = versions()
    (bundle / "packages/sandboxd/cli/__init__.py").write_text("raise SystemExit('broken')")
    status, said = attempt(bundle / "install")
    assert (status, "broken" in said, versions()) == (1, True, before)
    succeed(COMMAND, "--version")


def test_a_link_to_python_is_not_kept(bundle, public):
    """Its owner could point it elsewhere, and root would run that."""
    (link := public / "python3").symlink_to("/usr/bin/python3")
    succeed(bundle / "install", PYTHON=str(link))
    link.unlink()
    succeed(COMMAND, "--version")


def test_a_first_install_that_fails_late_can_be_repeated(bundle):
    (wants := Path("/etc/systemd/system/timers.target.wants")).mkdir(parents=True, exist_ok=True)
    (in_the_way := wants / "sandboxd-prune.timer").mkdir()
    assert "nothing was installed" in attempt(bundle / "install")[1]
    assert (os.path.lexists(COMMAND), versions()) == (False, set())
    in_the_way.rmdir()
    succeed(bundle / "install")
    assert in_the_way.is_symlink()


def test_what_does_not_fit_is_refused_before_anything_is_changed(bundle, public):
    about = json.loads((bundle / "bundle.json").read_text())
    for change, cause in [
        ({"python": "3.99"}, "is for CPython 3.99"),
        ({"machine": "riscv64"}, "on riscv64, and this is"),
        ({"glibc": "2.999"}, "needs glibc 2.999"),
    ]:
        (bundle / "bundle.json").write_text(json.dumps(about | change))
        status, said = attempt(bundle / "install")
        assert (status, cause in said) == (1, True)
    (bundle / "bundle.json").write_text(json.dumps(about))

    succeed("install", "/usr/bin/python3", python := public / "python3")
    for mode, owner, cause in [(0o700, 0, "is private"), (0o755, ALICE, "can change"), (0o775, 0, "can change")]:
        public.chmod(mode)
        os.chown(public, owner, ALICE)
        assert f"{public}" in (said := attempt(bundle / "install", PYTHON=str(python))[1]) and cause in said
    succeed("install", "-d", "-o", str(ALICE), TOP)
    assert f"others can change {TOP}; make that root's" in attempt(bundle / "install")[1]
    succeed("rm", "-r", TOP.parent)
    assert "not a program" in attempt(bundle / "install", PYTHON="/no/such")[1]
    succeed("install", "-m", "644", bundle / "setup.py", public)
    assert "needs root" in attempt(*AS_ALICE, "python3", public / "setup.py", "install")[1]
    assert (os.listdir("/usr/local"), STATE.exists(), CONFIG.exists()) == ([], False, False)


def test_make_install_builds_from_the_checkout(machine):
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{CHECKOUT}/.tools/bundle-wheels", "PIP_CONFIG_FILE": os.devnull}
    succeed("make", "install", cwd=CHECKOUT, **offline)
    assert "sandboxd, version" in succeed(*AS_ALICE, COMMAND, "--version")
