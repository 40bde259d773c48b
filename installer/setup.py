"""Installs, upgrades and removes sandboxd. It needs only the standard library.

Each version is a virtual environment in TOP/versions that never changes, and TOP/current names one of them.
A command's first line names its own version's Python, so a process keeps its code when `current` moves on.
"""

from __future__ import annotations  # an old Python must get far enough to be refused

import argparse
import ctypes
import fcntl
import grp
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

TOP = Path("/usr/local/lib/sandboxd")
VERSIONS, CURRENT = TOP / "versions", TOP / "current"
COMMAND = Path("/usr/local/bin/sandboxd")
UNITS = Path("/usr/local/lib/systemd/system")
CONFIG, STATE, RUNTIME = Path("/etc/sandboxd/config.yaml"), Path("/var/lib/sandboxd"), Path("/run/sandboxd")
GROUP = "sandboxd"
ENABLED = ("sandboxd.socket", "sandboxd-metrics.socket", "sandboxd.service", "sandboxd-prune.timer")
# sudo searches sbin first, and so do most runners. Some steps name the second by its whole path.
AWF_AHEAD, AWF, AWF_WATCH = Path("/usr/local/sbin/awf"), Path("/usr/local/bin/awf"), "sandboxd-awf.path"
# Not a link: AWF's installer writes through one, and would overwrite the command itself.
_AWF_SCRIPT = f'#!/bin/sh\nexec {CURRENT}/bin/awf "$@"\n'
# For BASH_ENV, which bash reads after the runner has put what steps added to $GITHUB_PATH in front.
_AWF_FIRST = f"case $PATH in {CURRENT}/awf:*) ;; *) PATH={CURRENT}/awf:$PATH ;; esac\n"
# systemd runs this at each boot and reload, so it also meets a runner that is installed later.
GENERATOR = Path("/usr/local/lib/systemd/system-generators/sandboxd-awf")
_GENERATOR = f"""#!/bin/sh
# Puts sandboxd's awf ahead of one that a job installs in its home, for as long as {AWF_WATCH} is enabled.
[ -L /etc/systemd/system/paths.target.wants/{AWF_WATCH} ] || exit 0
for unit in /etc/systemd/system/actions.runner.*.service; do
    if [ -f "$unit" ] && ! grep -q BASH_ENV "$unit"; then
        mkdir -p "$1/${{unit##*/}}.d"
        printf '[Service]\\nEnvironment=BASH_ENV={CURRENT}/awf-first.sh\\n' >"$1/${{unit##*/}}.d/00-sandboxd-awf.conf"
    fi
done
"""
# Where each shell looks for completions that no package brought.
COMPLETIONS = {
    "bash": Path("/usr/local/share/bash-completion/completions/sandboxd"),
    "zsh": Path("/usr/local/share/zsh/site-functions/_sandboxd"),
    "fish": Path("/etc/fish/completions/sandboxd.fish"),  # Debian's does not look in /usr/local
}
_LAUNCHER = "from sandboxd.{} import main\n\nmain()\n"
_ENVIRONMENT = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}


class Refusal(Exception):
    """Its message names the cause and the fix."""


def install(bundle: Path) -> None:
    about = json.loads((bundle / "bundle.json").read_text())
    python = Path(sys.executable).resolve()
    _check_fit(about)
    for path in (python, Path(os.__file__)):
        _check_place(path.resolve(), "use a Python under /usr, as in PYTHON=/usr/bin/python3")
    for path in (VERSIONS, UNITS, GENERATOR.parent):
        _check_place(path.resolve(), "make that root's, with mode 755")
    _lock()
    tree = Path(tempfile.mkdtemp(prefix=f"{about['version']}-", dir=VERSIONS))
    try:
        if sys.stderr.isatty():
            print(f"Installing sandboxd {about['version']} into {TOP}", file=sys.stderr)
        _build(tree, bundle, python)
        _provide_for_the_daemon(bundle)
        _switch_to(tree)
        _link_completions()
    finally:
        _remove_unused()
    print(f"sandboxd {about['version']} is installed. Admit a user with: sudo usermod -aG {GROUP} NAME")


def _check_fit(about: dict[str, str]) -> None:
    needed = f"CPython {about['python']} on {about['machine']}"
    here = f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}{sys.abiflags}"
    here += f" on {platform.machine()}"
    other = "or build a bundle on a machine like this one with `make dist`"
    if here != needed:
        raise Refusal(f"this bundle is for {needed}, and this is {here}; name such a Python with PYTHON=..., {other}")
    library, version = platform.libc_ver()
    if about["glibc"] and (library != "glibc" or _numbers(version) < _numbers(about["glibc"])):
        raise Refusal(f"this bundle needs glibc {about['glibc']} or newer; use a newer system, {other}")
    try:
        ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise Refusal("libseccomp is missing; install it, as in `sudo apt-get install libseccomp2`") from None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _check_place(path: Path, fix: str) -> None:
    """Every user runs what lies there, and so does root."""
    for part in filter(Path.exists, (path, *path.parents)):
        status = part.stat()
        if not status.st_mode & (0o001 if part.is_dir() else 0o004):
            raise Refusal(f"other users could not use {path}, since {part} is private; {fix}")
        if status.st_uid != 0 or status.st_mode & (0o022 if status.st_gid else 0o002):
            raise Refusal(f"root would run what lies in {path}, and others can change {part}; {fix}")


def _lock() -> None:
    """Until this process ends."""
    VERSIONS.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(TOP / "lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)


def _build(tree: Path, bundle: Path, python: Path) -> None:
    # By the path that was checked: a virtual environment links to its Python by whatever name that was started.
    _call(python, "-I", "-m", "venv", "--without-pip", tree)
    [packages] = tree.glob("lib/python*/site-packages")
    # Times are kept, since the bytecode is valid only for them.
    _call("cp", "-RT", "--preserve=timestamps", bundle / "packages", packages)
    _call("cp", "-R", bundle / "systemd", tree)
    for command, module in (("sandboxd", "cli"), ("awf", "awf")):
        _write(tree / "bin" / command, f"#!{tree}/bin/python -I\n{_LAUNCHER.format(module)}", 0o755)
    _link(tree / "awf/awf", Path("../bin/awf"))
    _write(tree / "awf-first.sh", _AWF_FIRST, 0o644)
    _write(tree / "bin/sandboxd-setup", f"#!{python} -I\n{Path(__file__).read_text()}", 0o755)
    _call(tree / "bin/python", "-I", "-m", "compileall", "-q", packages)
    _call("chmod", "-R", "u=rwX,go=rX", tree)
    _call(tree / "bin/sandboxd", "--version")
    for shell in COMPLETIONS:
        _write(tree / "completions" / shell, _call(tree / "bin/sandboxd", "completion", shell), 0o644)
    _call("sync", "--file-system", tree)


def _provide_for_the_daemon(bundle: Path) -> None:
    try:
        grp.getgrnam(GROUP)
    except KeyError:
        _call("groupadd", "--system", GROUP)
    STATE.mkdir(0o700, parents=True, exist_ok=True)
    for path in (CONFIG, CONFIG.with_name("environment")):
        if not os.path.lexists(path):
            _write(path, (bundle / path.name).read_text(), 0o600)


def _switch_to(tree: Path) -> None:
    """If a step fails, or a running daemon cannot hand over to it, the old version stays."""
    previous = CURRENT.resolve() if CURRENT.exists() else None
    is_serving = _has_systemd() and _systemctl_says("is-active", "sandboxd.service")
    try:
        _activate(tree)
        if previous and is_serving:
            _call(CURRENT / "bin/sandboxd", "reload")
        if not previous and shutil.which("systemctl", path=_ENVIRONMENT["PATH"]):  # later, the operator chooses
            _call("systemctl", "enable", *ENABLED)
    except (Refusal, OSError) as error:
        if previous:
            _activate(previous)
        else:  # or the next attempt would pass for an upgrade, and enable nothing
            for link in (COMMAND, CURRENT):
                link.unlink(missing_ok=True)
        raise Refusal(f"nothing was {'upgraded' if previous else 'installed'}: {error}") from None
    if not (previous and (previous / "bin/awf").exists()):  # later, the operator chooses
        claim_awf()
        _write(GENERATOR, _GENERATOR, 0o755)
        if shutil.which("systemctl", path=_ENVIRONMENT["PATH"]):
            _call("systemctl", "enable", *["--now"] * _has_systemd(), AWF_WATCH)
    if not _has_systemd():
        print("systemd is not running. If it will not at the next boot either, run `sandboxd serve` as root.")
    elif not is_serving and _systemctl_says("is-enabled", "sandboxd.service"):
        try:
            _call("systemctl", "start", "sandboxd.service", "sandboxd-prune.timer")
        except Refusal:
            raise Refusal(
                "it is installed, but did not start; see `journalctl -u sandboxd` and `sudo sandboxd doctor`"
            ) from None


def _activate(tree: Path) -> None:
    _link(CURRENT, tree)
    _link(COMMAND, CURRENT / "bin/sandboxd")
    for unit in (tree / "systemd").iterdir():
        _write(UNITS / unit.name, unit.read_text(), 0o644)
    if _has_systemd():
        _call("systemctl", "daemon-reload")


def _link_completions() -> None:
    """sandboxd works without them, so a place that will not do is no failure."""
    for shell, link in COMPLETIONS.items():
        try:
            _check_place(link.parent.resolve(), "see `sandboxd completion --help`")
            _link(link, CURRENT / "completions" / shell)
        except (Refusal, OSError) as error:
            print(f"Completion for {shell} is not installed: {error}")


def claim_awf() -> None:
    """Another awf stays beside ours, under a longer name."""
    for path in (AWF_AHEAD, AWF):
        if _is_our_awf(path):
            continue
        if os.path.lexists(path):
            _displaced(path).unlink(missing_ok=True)
            os.link(path, _displaced(path), follow_symlinks=False)
            print(f"The awf that was at {path} is now {_displaced(path)}.")
        if path == AWF:
            _write(path, _AWF_SCRIPT, 0o755)
        else:
            _link(path, CURRENT / "bin/awf")


def _give_awf_back() -> None:
    for path in filter(_is_our_awf, (AWF_AHEAD, AWF)):
        path.unlink()
        with suppress(FileNotFoundError):
            _displaced(path).rename(path)


def _is_our_awf(path: Path) -> bool:
    if path.is_symlink():
        return path.readlink() == CURRENT / "bin/awf"
    return path.is_file() and path.stat().st_size == len(_AWF_SCRIPT) and path.read_bytes() == _AWF_SCRIPT.encode()


def _displaced(path: Path) -> Path:
    return path.with_name("awf.displaced")


def prune() -> None:
    _lock()
    _remove_unused()


def _remove_unused() -> None:
    kept = {CURRENT.resolve().name, *_users().values()}
    for tree in VERSIONS.iterdir():
        if tree.name not in kept:
            shutil.rmtree(tree)


def _users() -> dict[int, str]:
    """Each process that runs a version's Python, with that version. Clients load code late too."""
    users = {}
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError, ValueError, IndexError):
            program = Path(os.fsdecode(file.read_bytes().partition(b"\0")[0]))
            users[int(file.parent.name)] = program.relative_to(VERSIONS).parts[0]
    return users


def uninstall(purge: bool) -> None:
    _lock()
    units = sorted(UNITS.glob("sandboxd[.-]*"))
    if units and _has_systemd():
        _call("systemctl", "stop", *(unit.name for unit in units))
    deadline = time.monotonic() + 10
    while users := _users():
        if time.monotonic() > deadline:
            raise Refusal(f"sandboxd is still in use by process {min(users)}; let that end, and try again")
        time.sleep(0.1)
    if units and shutil.which("systemctl", path=_ENVIRONMENT["PATH"]):
        _call("systemctl", "disable", *ENABLED, *[AWF_WATCH] * (UNITS / AWF_WATCH in units))
    _give_awf_back()
    for path in (*units, GENERATOR, COMMAND):
        path.unlink(missing_ok=True)
    for link in COMPLETIONS.values():
        if link.is_symlink() and link.readlink().is_relative_to(CURRENT):
            link.unlink()
    if _has_systemd():
        _call("systemctl", "daemon-reload")
    shutil.rmtree(TOP)
    if not purge:
        print(f"sandboxd is removed. {CONFIG.parent}, the records in {STATE} and the group {GROUP} remain.")
        return
    _call("rm", "-rf", "--one-file-system", CONFIG.parent, RUNTIME)
    if STATE.exists():
        _call("find", f"{STATE}/", "-xdev", "-mindepth", "1", "-delete")
        with suppress(OSError):  # it may be a volume of its own, or a link to one
            STATE.rmdir()
    with suppress(KeyError):
        _call("groupdel", grp.getgrnam(GROUP).gr_name)
    print("sandboxd is removed, with its configuration, its records and its group.")


def _has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def _systemctl_says(question: str, unit: str) -> bool:
    return subprocess.run(["systemctl", "--quiet", question, unit], env=_ENVIRONMENT, check=False).returncode == 0


def _call(*command: str | Path) -> str:
    done = subprocess.run(command, env=_ENVIRONMENT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Refusal(f"`{' '.join(map(str, command))}` failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def _write(path: Path, text: str, mode: int) -> None:
    new = _beside(path)
    with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # a power cut could leave a unit empty, which masks it
    new.replace(path)


def _link(path: Path, target: Path) -> None:
    (new := _beside(path)).symlink_to(target)
    new.replace(path)


def _beside(path: Path) -> Path:
    """A free name from which one rename replaces `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (new := path.with_name(f".{path.name}.new")).unlink(missing_ok=True)
    return new


def main() -> None:
    parser = argparse.ArgumentParser(prog="sandboxd-setup")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("install", help="install or upgrade from the bundle in which this lies")
    actions.add_parser("prune", help="remove old versions that nothing uses")
    actions.add_parser("claim-awf", help="put sandboxd's awf back in /usr/local")
    removal = actions.add_parser("uninstall", help="stop the daemon and remove sandboxd")
    removal.add_argument("--purge", action="store_true", help="remove the configuration, records and group too")
    arguments = parser.parse_args()
    os.umask(0o022)
    try:
        if os.geteuid() != 0:
            raise Refusal("this needs root; use sudo")
        if arguments.action == "install":
            install(Path(__file__).absolute().parent)
        elif arguments.action == "prune":
            prune()
        elif arguments.action == "claim-awf":
            claim_awf()
        else:
            uninstall(arguments.purge)
    except (Refusal, OSError) as error:
        sys.exit(f"sandboxd: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
