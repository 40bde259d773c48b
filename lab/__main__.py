"""`python -m lab ARG...` runs `python ARG...` as root in the lab: no route out, and a clean environment.

The lab has its own network, mounts and processes, so whatever is started in it ends with it.
With `--split` first, several labs run at once, and share the test files out by `--claims=DIRECTORY`.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from lab.places import CHECKOUT, DNS_ADDRESS, LAB_NETWORKS

_LABS = 3  # tests often wait, so two would leave two cores partly idle
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def main() -> int:
    if os.getpid() == 1:
        return _furnish_and_run(Path(os.environ["LAB_SCRATCH"]), sys.argv[1:])
    command = [sys.executable, "-B", "-m", "lab", *sys.argv[1:]]
    if os.geteuid() != 0:
        print("The lab makes namespaces, which needs root: using sudo.", flush=True)
        os.execvp("sudo", ["sudo", "env", f"PATH={os.environ['PATH']}", *command])
    if sys.argv[1] == "--split":
        return _split([word for word in command if word != "--split"])
    scratch = tempfile.mkdtemp(prefix="sandboxd-lab-", dir="/var/tmp")
    node = [os.path.dirname(os.path.realpath(found)) for found in [shutil.which("node")] if found]
    environment = {
        "PATH": ":".join(dict.fromkeys([*_SYSTEM_PATH.split(":"), *node])),
        "HOME": f"{scratch}/home",
        "TMPDIR": f"{scratch}/tmp",
        "LANG": "C.UTF-8",
        "TERM": os.environ.get("TERM", "dumb"),
        "LAB_SCRATCH": scratch,
    }
    namespaces = ["unshare", "--net", "--mount", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"]
    signal.signal(signal.SIGINT, lambda *_: None)  # it reaches the command, which tidies up
    try:
        return subprocess.run([*namespaces, *command], env=environment, cwd=CHECKOUT, check=False).returncode
    finally:
        subprocess.run(["rm", "-rf", scratch], check=True)


def _split(command: list[str]) -> int:
    """The others' output waits for the first one's end."""
    signal.signal(signal.SIGINT, lambda *_: None)
    with ExitStack() as undo:
        command = [*command, f"--claims={undo.enter_context(tempfile.TemporaryDirectory())}"]
        outputs = [undo.enter_context(tempfile.TemporaryFile()) for _ in range(_LABS - 1)]
        others = [subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=each, stderr=each) for each in outputs]
        statuses = [subprocess.run(command, check=False).returncode, *(each.wait() for each in others)]
        for output in outputs:
            output.seek(0)
            shutil.copyfileobj(output, sys.stdout.buffer)
    return next(filter(None, statuses), 0)


def _furnish_and_run(scratch: Path, arguments: list[str]) -> int:
    os.umask(0o022)
    scratch.chmod(0o755)
    for name in ("home", "tmp", "public"):
        (scratch / name).mkdir()
    _call("ip", "link", "set", "lo", "up")
    for network in LAB_NETWORKS:
        _call("ip", "address", "add", network, "dev", "lo")
    resolv_conf = Path("/etc/resolv.conf").resolve()
    _call("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    if resolv_conf.is_relative_to("/run"):
        resolv_conf.parent.mkdir(parents=True, exist_ok=True)
        resolv_conf.touch()
    (scratch / "resolv.conf").write_text(f"nameserver {DNS_ADDRESS}\n")
    _call("mount", "--bind", scratch / "resolv.conf", resolv_conf)
    # A part of the host that no cover hides, and that is the lab's to write to.
    needed = (CHECKOUT, Path(sys.base_prefix).resolve())
    public = next(top for top in ("/srv", "/media", "/mnt") if not any(p.is_relative_to(top) for p in needed))
    _call("mount", "--bind", scratch / "public", public)

    signal.signal(signal.SIGINT, lambda *_: None)
    child = os.posix_spawn(sys.executable, [sys.executable, "-B", *arguments], os.environ | {"LAB_PUBLIC": public})
    while (reaped := os.wait())[0] != child:  # this is process 1, so orphans come here
        pass
    return os.waitstatus_to_exitcode(reaped[1])


def _call(*command: str | Path) -> None:
    subprocess.run(command, check=True)


if __name__ == "__main__":
    sys.exit(main())
