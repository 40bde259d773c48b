"""Guards that could be removed without any other test noticing, most of them because a second one stands behind."""

import json
import os
import pwd
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pyseccomp
import pytest

from lab.internet import Reply
from lab.places import SANDBOXD
from sandboxd.errors import Refusal
from sandboxd.processes import uids
from tests.caller import eventually

CANARY = "canary-5f1d9c0e"
ALLOW = ("--allow-domains", "listed.test")
ATTEMPT = """
import ctypes, errno, os, socket, stat
libc = ctypes.CDLL(None, use_errno=True)
def call(number, *arguments):
    if libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)) < 0:
        raise OSError(ctypes.get_errno(), "")
def attempt(function, *arguments):
    try:
        function(*arguments)
        print("works")
    except OSError as error:
        print(errno.errorcode[error.errno])
"""


def number(call):
    return pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, call)


@contextmanager
def shown_at(place, source):
    """In the lab's mount namespace alone."""
    subprocess.run(["mount", "--bind", source, place], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "-l", place], check=True)


def test_another_accounts_home_is_covered_wherever_it_lies(root, public, tmp_path):
    root.on_host(f"cd {public}; mkdir carol; echo x > carol/notes; echo x > control")
    (tmp_path / "passwd").write_text(f"root:x:0:0::/root:/bin/sh\ncarol:x:41003:41003::{public}/carol:/bin/sh\n")
    with shown_at("/etc/passwd", tmp_path / "passwd"):
        assert root.output(f"find {public} -type f") == f"{public}/control\n"


def test_a_runner_that_no_variable_names_is_found_among_the_callers_ancestors(root, public):
    root.on_host(f"cd {public}; mkdir -p runner/bin; ln -s /bin/sh runner/bin/Runner.Worker; echo x > runner/job")
    look = f"{SANDBOXD} run -- find {public} -type f; true"
    assert root.on_host(look) == f"{public}/runner/job\n"
    assert root.on_host(f"{public}/runner/bin/Runner.Worker -c {shlex.quote(look)}") == ""


def test_system_settings_are_hidden_if_they_hold_a_password(root, public):
    (public / "plain.sh").write_text("export INDEX=https://index.test\n")
    (public / "private.sh").write_text(f"export INDEX=https://user:{CANARY}@index.test\n")
    with shown_at("/etc/profile.d", public):
        assert root.output("ls /etc/profile.d") == "plain.sh\n"


def test_a_uid_is_not_given_out_twice(monkeypatch):
    monkeypatch.setattr(uids, "RESERVED", range(69_999, 70_000))  # which no daemon takes
    first = uids.Uid()
    with pytest.raises(Refusal, match="is free"):
        uids.Uid()
    first.release()
    uids.Uid().release()


def test_nor_one_that_an_account_has(monkeypatch):
    monkeypatch.setattr(uids, "RESERVED", [pwd.getpwnam("nobody").pw_uid])
    with pytest.raises(Refusal, match="is free"):
        uids.Uid()


@pytest.mark.parametrize(
    ("meanwhile", "said"),
    [("chmod 700 .", "Permission denied"), ("mv data old; ln -s other data", "symbolic links")],
    ids=["closed", "linked"],
)
def test_a_source_that_changes_after_the_plan_is_not_mounted(alice, root, daemon, meanwhile, said):
    root.on_host("mkdir data other; echo secret | tee data/file other/file")
    spares = [process for process in daemon.settled_processes() if process.name() == "sandboxd-jail"]
    for spare in spares:
        spare.suspend()
    try:
        client = alice.popen("run", "--mount", f"{root.workspace}/data:/data", "--", "cat", "/data/file")
        eventually(lambda: json.loads(alice.sandboxd("ps", "--json").stdout))  # listed once it is planned
        root.on_host(meanwhile)
    finally:
        for spare in spares:
            spare.resume()
    seen, complaint = client.communicate(timeout=30)
    assert (client.returncode, seen, said in complaint) == (125, "", True)


def test_the_filter_refuses_calls_before_the_kernel_sees_their_arguments(root):
    """These are invalid, so the kernel's own answer would be another error."""
    names = """add_key request_key io_uring_enter io_uring_register bpf perf_event_open userfaultfd
        setns mount umount2""".split()
    calls = dict.fromkeys(names, (-1,) * 5)
    calls["clone"] = (0x10000000 | 0x200, 0, 0, 0, 0)  # CLONE_NEWUSER, which cannot go with CLONE_FS
    calls["ioctl"] = (-1, 0x541C, 0)  # TIOCLINUX
    calls["socketpair"] = (int(socket.AF_INET), int(socket.SOCK_STREAM), 0, 0)
    code = ATTEMPT + "".join(f"attempt(call, {number(name)}, *{given})\n" for name, given in calls.items())
    answers = dict(zip(calls, root.python(code).split(), strict=True))
    assert answers == dict.fromkeys(calls, "EPERM") | {"socketpair": "EAFNOSUPPORT"}


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the code is x86's")
def test_calls_of_another_architecture_fail(root):
    code = """
import ctypes, mmap
page = mmap.mmap(-1, 4096, prot=7)
page.write(bytes.fromhex("b814000000 cd80 c3"))  # i386's getpid
print(ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))())
"""
    if subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).returncode:
        pytest.skip("this kernel takes no 32-bit calls")
    assert root.python(code) == "-38\n"  # ENOSYS


def test_the_filter_for_services(tmp_path):
    code = """
from sandboxd import linux
from sandboxd.jail.blueprint import service_filter
linux.load_seccomp(service_filter())
attempt(os.open, "file", os.O_RDONLY)
attempt(socket.socket)
attempt(os.open, "file", os.O_WRONLY)
attempt(os.open, "new", os.O_CREAT)
attempt(os.unlink, "file")
attempt(os.execv, "missing", ["missing"])
attempt(lambda: os.fork() or os._exit(0))
attempt(socket.socketpair, socket.AF_UNIX, socket.SOCK_DGRAM)
attempt(socket.socket, socket.AF_UNIX)
attempt(linux.open_without_links, "file")
"""
    (tmp_path / "file").touch()
    answers = subprocess.check_output([sys.executable, "-c", ATTEMPT + code], cwd=tmp_path, text=True).split()
    assert answers == ["works"] * 2 + ["EPERM"] * 6 + ["EAFNOSUPPORT", "ENOSYS"]


def test_a_direct_write_cannot_create_a_file_that_is_setuid_from_the_start(root):
    code = f"""
attempt(os.open, "plain", os.O_CREAT, 0o755)
for mode in (0o4755, 0o2755):
    attempt(os.open, f"opened{{mode}}", os.O_CREAT, mode)
    attempt(os.open, ".", os.O_TMPFILE | os.O_WRONLY, mode)
    attempt(os.mknod, f"node{{mode}}", stat.S_IFREG | mode)
attempt(call, {number("openat2")}, -1, 0, 0, 0)
"""
    assert root.python(ATTEMPT + code, "--live").split() == ["works", *["EPERM"] * 6, "ENOSYS"]
    assert os.listdir(root.workspace) == ["plain"]


def test_a_jail_cannot_turn_core_dumps_on(root):
    assert root.output("ulimit -Hc") == "0\n"


def test_no_one_file_outgrows_the_disk_limit_between_polls(root):
    assert root.output("truncate -s 19M a; truncate -s 21M b; stat -c %s a b", "--disk", "20M") == f"{19 << 20}\n0\n"


def test_a_configuration_that_git_cannot_parse_is_shown_empty(root):
    root.on_host(f"git init -q sub; printf '[http]\\nextraheader = {CANARY}\\n[broken' >> sub/.git/config")
    assert root.output("cat sub/.git/config") == ""


def test_a_repository_cannot_be_made_to_borrow_objects(root):
    root.make_repository()
    done = root.run("echo /elsewhere | tee .git/objects/info/alternates .git/objects/info/http-alternates")
    assert (done.returncode, os.listdir(root.workspace / ".git/objects/info")) == (0, [])


def test_a_git_pointer_is_neither_made_nor_replaced(root):
    root.make_repository()
    root.on_host("git init -q --separate-git-dir ../apart sub")
    pointer = (root.workspace / "sub/.git").read_text()
    root.output("mkdir a b; echo 'gitdir: ../x' > a/.git; ln -s ../x b/.git; rm sub/.git; git init -q sub")
    assert root.on_host("find a b -mindepth 1; cat sub/.git") == pointer


def test_hooks_that_live_in_the_checkout_are_read_only_under_live(root):
    root.make_repository()
    root.on_host("mkdir -p tools/hooks; git config core.hooksPath tools/hooks")
    root.run("touch tools/open; mv tools moved; mkdir -p tools/hooks; touch tools/hooks/pre-commit", "--live")
    assert root.on_host("find tools -type f") == "tools/open\n"


def test_changes_are_not_applied_to_another_directory_of_the_same_name(root):
    root.output("touch file", "--stage")
    root.on_host("mv ../work ../old; mkdir ../work")
    assert (root.sandboxd("apply", root.last_run()["id"]).returncode, os.listdir(root.workspace)) == (125, [])


def test_a_url_cannot_name_another_host_than_its_connection(root, internet):
    site = internet.site("listed.test")
    script = "curl -s --noproxy '*' --request-target http://other.test/ http://listed.test"
    assert ("its URL names another host" in root.output(script, *ALLOW), site.connections) == (True, 0)


def test_a_server_cannot_switch_to_a_protocol_that_was_not_offered(root, internet):
    internet.site("listed.test", lambda request: Reply(status=101, headers={"Upgrade": "h2c"}))
    script = "curl -si -m 3 -H 'Connection: upgrade' -H 'Upgrade: websocket' http://listed.test | head -1"
    assert "502" in root.output(script, *ALLOW)


def test_a_private_daemon_serves_only_root(root, alice, tmp_path):
    del root.environment["SANDBOXD_SOCKET"]
    with root.running("echo ready; read x", env={"SANDBOXD_STATE_DIR": str(tmp_path / "state")}) as client:
        [daemon] = psutil.Process(client.pid).children()
        [address] = {each.laddr for each in daemon.net_connections("unix") if each.laddr.startswith("@sandboxd-")}
        answers = [caller.sandboxd("ps", env={"SANDBOXD_SOCKET": address}) for caller in (root, alice)]
        client.communicate("\n")
    assert (answers[0].returncode, "does not serve you" in answers[1].stderr) == (0, True)


def test_set_id_bits_that_a_change_of_owner_leaves_are_cleared_too(root):
    root.output("touch file; mkdir directory; chmod 2745 file; chmod 6755 directory")
    assert root.on_host("stat -c %a file directory") == "745\n755\n"


def test_a_run_id_cannot_be_a_path_to_anothers_record(alice, bob, daemon):
    for caller in (alice, bob):  # the path leads through Bob's own directory, which must exist
        caller.output("true")
    url = f"http://localhost/v1/runs/..%2F{alice.uid}%2F{alice.last_run()['id']}"
    assert bob.on_host(f"curl -s -o /dev/null -w '%{{http_code}}' --unix-socket {daemon.socket} {url}") == "404"
