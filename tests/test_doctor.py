"""`sandboxd doctor`, on a sound machine and with each feature really broken for that one command."""

import os
import re
import socket
import subprocess
import sys

import pytest

from lab.places import SANDBOXD

# Has the kernel fail a system call, if its arguments match, as it would without the feature.
WITHOUT = """
import errno, os, sys, pyseccomp as s
rules = s.SyscallFilter(s.ALLOW)
rules.add_rule(s.ERRNO(errno.{}), {})
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
"""


def without(call, error="ENOSYS"):
    return [sys.executable, "-c", WITHOUT.format(error, call)]


def after(script):
    return ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]


def doctor(caller, *wrapper):
    """The names of what failed, and all that it printed, unwrapped."""
    done = subprocess.run(
        caller.as_self(*wrapper, SANDBOXD, "doctor"),
        cwd=caller.workspace,
        env=caller.environment,
        capture_output=True,
        text=True,
    )
    failed = set(re.findall("^FAIL  ([^:]+)", done.stdout, re.MULTILINE))
    assert (done.returncode, "Traceback" in done.stderr, "internal error" in done.stdout) == (
        125 if failed else 0,
        False,
        False,
    ), done.stdout + done.stderr
    return failed, " ".join(done.stdout.split())


@pytest.fixture
def alone(root):
    del root.environment["SANDBOXD_SOCKET"]
    root.environment["SANDBOXD_STATE_DIR"] = str(root.top / "state")
    return root


def test_a_sound_machine_passes_and_nothing_is_left(alone):
    failed, said = doctor(alone)
    assert (failed, "each command starts its own ok a whole run" in said) == (set(), True)
    assert os.listdir(alone.workspace) == os.listdir(alone.top / "state/daemons") == []


def test_it_uses_a_running_daemon_and_tries_what_the_caller_can(anyone):
    anyone.environment["SANDBOXD_STATE_DIR"] = str(anyone.top / "state")
    failed, said = doctor(anyone)
    assert (failed, "ok daemon: version" in said, "ok a whole run" in said) == (set(), True, True)
    assert ("ok fanotify" in said, "sudo" in said.partition("mitmproxy")[0]) == (anyone.uid == 0, anyone.uid != 0)


def test_a_user_with_no_daemon_is_told_how_to_get_one(alice):
    del alice.environment["SANDBOXD_SOCKET"]
    failed, said = doctor(alice)
    assert (failed, "A restricted pod cannot" in said, "skip a whole run" in said) == ({"daemon"}, True, True)


def test_a_daemon_that_never_answers_is_named(alice):
    impatient = "from sandboxd import cli; from sandboxd.jail import trials; trials.SECONDS = 5; del sys.argv[0]"
    with socket.create_server(path := str(alice.top / "silent"), family=socket.AF_UNIX):
        os.chmod(path, 0o666)
        alice.environment["SANDBOXD_SOCKET"] = path
        failed, said = doctor(alice, sys.executable, "-c", f"import sys; {impatient}; cli.main()")
    assert (failed, "no answer in 5 s" in said, "systemctl status" in said) == ({"daemon"}, True, True)


BROKEN = {
    "namespaces": (["setpriv", "--bounding-set=-sys_admin"], "--privileged"),
    "a fresh /proc": (["setpriv", "--bounding-set=-mknod"], "forbid mknod"),
    "nftables tproxy": (without("'socket', s.Arg(0, s.EQ, 16), s.Arg(2, s.EQ, 12)", "EPROTONOSUPPORT"), "modprobe"),
    "cgroups": (after("umount --recursive --lazy /sys/fs/cgroup"), "Mount /sys/fs/cgroup writable"),
    "seccomp with user notification": (without("'ioctl', s.Arg(1, s.MASKED_EQ, 0xFF00, 0x2100)"), "libseccomp2"),
    "reading programs' arguments": (["setpriv", "--bounding-set=-sys_ptrace"], "CAP_SYS_PTRACE"),
    "fanotify": (without("'fanotify_init'"), "CONFIG_FANOTIFY"),
    "uid range": (["unshare", "--user", "--map-root-user"], "rootless container"),
    "overlayfs": (after("mkdir ../state; mount -t ramfs -o mode=700 ramfs ../state"), "on a volume"),
    "idmapped workspace": (after('mount -t ramfs ramfs "$PWD"; cd "$PWD"'), "Work on a local filesystem"),
    "disk": (after("mkdir ../state; mount -t tmpfs -o mode=700,nr_inodes=500 tmpfs ../state"), "Free some space"),
    "state directory": (after("mkdir -m 777 ../state"), "writable by root alone"),
    "operator's file": (after("echo 'ceilng: {}' > ../c.yaml; export SANDBOXD_CONFIG=$PWD/../c.yaml"), "c.yaml:1"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_what_is_broken_is_named_with_its_fix(alone, name):
    wrapper, fix = BROKEN[name]
    failed, said = doctor(alone, *wrapper)
    assert name in failed, said
    assert fix in re.split(" (?:ok|FAIL|warn|skip) ", said.partition(f"FAIL {name}")[2])[0]
    assert "ok kernel" in said
