"""The commits of a `--live` run reach the host while it runs, and nothing else of a git directory does."""

import asyncio
import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from sandboxd.errors import Refusal
from sandboxd.processes.channel import Channel, Ready
from sandboxd.processes.children import Child, readable
from sandboxd.processes.privileges import User
from sandboxd.runs import live_commits
from sandboxd.workspace import publishing
from sandboxd.workspace.published import Published
from sandboxd.workspace.publishing import ChangingTree, Publication, look_at
from sandboxd.workspace.tree import Tree
from sandboxd.workspace.types import StagedTree
from tests.caller import eventually

STATE = "git for-each-ref; git symbolic-ref HEAD; git ls-files --stage; git reflog; git fsck --no-dangling"
COMMIT = "echo more >> tracked; git commit -qam more"


@contextmanager
def agent(caller):
    """Gives a function that runs a line in the jail, and the client."""
    script = 'echo ready; while read -r line; do (eval "$line") 2>&1; echo "status $?"; done'
    with caller.running(script, "--live") as client:

        def do(line):
            print(line, file=client.stdin, flush=True)
            said = ""
            while not (last := client.stdout.readline()).startswith("status "):
                assert last, client.stderr.read()
                said += last
            assert last == "status 0\n", said
            return said

        yield do, client


def arrives(caller, do, question="git rev-parse HEAD; git symbolic-ref HEAD"):
    answer = do(question)
    eventually(lambda: caller.on_host(f"set +e; {question}; true") == answer, seconds=60)


def test_the_host_makes_a_patch_and_a_bundle_of_the_agents_branch_mid_run(anyone):
    """With the commands of gh-aw's safe-outputs server."""
    anyone.make_repository()
    anyone.on_host("git clone -q . ../origin; git remote add origin ../origin; git fetch -q")
    with agent(anyone) as (do, client):
        do(f"umask 077; git checkout -qb fix/typo; {COMMIT}")
        arrives(anyone, do)
        assert anyone.on_host("git rev-parse --abbrev-ref HEAD") == "fix/typo\n"
        patch = anyone.on_host(
            "tip=$(git rev-parse --verify --quiet refs/heads/fix/typo); base=$(git merge-base origin/main $tip);"
            "git rev-list --count $base..$tip; git format-patch $base..$tip --stdout;"
            "git bundle create -q ../bundle $base..fix/typo; git -C ../origin fetch -q ../bundle fix/typo"
        )
        assert patch.startswith("1\nFrom ") and "\n+more\n" in patch
        anyone.on_host("git -C ../origin commit -q --allow-empty -m theirs; git fetch -q; git status")
        do(COMMIT)
        arrives(anyone, do, "git rev-parse HEAD; git ls-files --stage")
        do(f"{COMMIT}; git checkout -qb fix/other; git branch -qD fix/typo")
        expected = do("git rev-parse HEAD; git reflog")
        assert (client.communicate("")[1], client.returncode) == ("", 0)
    assert anyone.on_host("git rev-parse HEAD; git reflog; git status --short; git fsck --no-dangling") == expected
    assert anyone.on_host("git branch --list 'fix/*'; git log -1 --format=%s origin/main") == "* fix/other\ntheirs\n"
    assert anyone.on_host(f"find .git ! -uid {anyone.uid} -o -name '.sandboxd*'") == ""


def test_refs_that_were_packed_or_deleted_after_they_arrived_end_as_the_jail_had_them(alice):
    alice.make_repository()
    with agent(alice) as (do, client):
        do(f"git checkout -qb a/kept; {COMMIT}; git branch a/dropped; git branch a/last")
        arrives(alice, do, "git for-each-ref")
        do(f"git branch -qD a/dropped; {COMMIT}; git gc -q --prune=now; git branch a/late")
        arrives(alice, do, "git for-each-ref")
        expected = do(f"git update-ref -d refs/heads/a/late; {COMMIT}; {STATE}")
        assert (client.communicate("")[1], client.returncode) == ("", 0)
    assert alice.on_host(STATE) == expected


def test_only_whole_history_arrives(alice):
    alice.make_repository()
    planted = ["commondir", "config.worktree", "objects/info/alternates", "modules/new/config", "refs/heads/x.lock"]
    planted += ["objects/ab/tmp_obj_1", "refs/inner/config", "refs/inner/hooks/pre-commit"]
    links = ["refs/heads/link", "objects/ab/cdef", "refs/linked"]
    with agent(alice) as (do, client):
        tip = do(f"{COMMIT}; git rev-parse HEAD").strip()
        do("cd .git; mkdir -p ../inner/objects ../inner/refs; touch ../inner/HEAD; mv ../inner refs")
        do(f"cd .git; for p in {' '.join(planted)}; do mkdir -p $(dirname $p); echo /tmp > $p; done")
        do(f"cd .git; for p in {' '.join(links)}; do ln -s /etc $p; done; ! touch hooks/pre-commit && ! touch config")
        do(f"echo {tip} > .git/refs/heads/sign")
        eventually((alice.workspace / ".git/refs/heads/sign").exists, seconds=60)
        assert [path for path in planted + links if os.path.lexists(alice.workspace / ".git" / path)] == []
        do("rm .git/refs/heads/x.lock .git/objects/ab/tmp_obj_1 .git/modules/new/config")
        client.communicate("")
    assert [path for path in planted + links if os.path.lexists(alice.workspace / ".git" / path)] == []


def test_a_branch_that_the_host_moved_meanwhile_is_a_conflict(alice):
    alice.make_repository()
    with agent(alice) as (do, client):
        do(COMMIT)
        arrives(alice, do, "git rev-parse HEAD; git ls-files --stage")
        theirs = alice.on_host("git update-ref refs/heads/main $(git commit-tree -m host HEAD:); git rev-parse main")
        tip = do(f"{COMMIT}; git rev-parse HEAD").strip()
        eventually((alice.workspace / ".git/objects" / tip[:2] / tip[2:]).exists, seconds=60)
        assert "refs/heads/main" in client.communicate("")[1]
    assert alice.on_host("git rev-parse main") == theirs


def test_what_the_host_built_on_stays_when_the_jail_prunes_it(alice):
    alice.make_repository()
    with agent(alice) as (do, client):
        tip = do(f"git checkout -qb draft; {COMMIT}; git rev-parse HEAD").strip()
        arrives(alice, do)
        do("git checkout -q main; git branch -qD draft; git reflog expire --expire=now --all; git prune")
        alice.on_host(f"git branch kept {tip}")
        assert (client.communicate("")[1], client.returncode) == ("", 0)
    assert alice.on_host("git show kept:tracked; git branch") == "one\nmore\n  kept\n* main\n"


def test_after_the_daemon_dies_what_had_arrived_is_no_conflict(root, tmp_path):
    del root.environment["SANDBOXD_SOCKET"]
    root.environment["SANDBOXD_STATE_DIR"] = str(tmp_path / "state")
    root.make_repository()
    with agent(root) as (do, client):
        do(COMMIT)
        arrives(root, do)
        expected = do(f"{COMMIT}; {STATE}")
        (daemon,) = psutil.Process(client.pid).children()
        daemon.kill()
        eventually(lambda: not list(tmp_path.glob("state/daemons/*")))
    assert root.on_host(STATE) == expected


class Layer:
    """A plain directory as an upper layer, which a test can change in the middle of a pass."""

    def __init__(self, top):
        self.host, self.upper, self.record = top / "host", top / "upper", top / "published"
        subprocess.run(["git", "init", "-q", "--bare", self.host], check=True)
        self.write("refs/heads/new", "objects/ab/cd")
        self.tree = StagedTree(str(self.host), 0, 0, "", User(0, 0), git_dirs=[""])

    def write(self, *paths, on_host=False):
        for path in paths:
            file = (self.host if on_host else self.upper) / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(str(file))

    def publish(self, marks=None, on_open=lambda path: None, since_ns=1 << 62):
        class Watched(ChangingTree):
            def open_file(self, path):
                on_open(path)
                return super().open_file(path)

        host, upper = Tree(os.open(self.host, os.O_PATH)), Watched(os.open(self.upper, os.O_RDONLY))
        try:
            with open(self.record, "a+b") as file:
                published = Published(self.record.read_bytes())
                marks = marks or look_at(self.tree, upper).marks
                Publication(self.tree, host, upper, "run", since_ns, published).publish(marks, file)
        finally:
            os.close(host.fd)
            os.close(upper.fd)


def test_a_ref_arrives_after_its_objects_even_those_written_during_the_pass(tmp_path, monkeypatch):
    layer, order, rename = Layer(tmp_path), [], os.rename
    layer.write("HEAD", "objects/pack/pack-1.idx", "objects/pack/pack-1.pack")
    monkeypatch.setattr(os, "rename", lambda held, name, **fds: (order.append(name), rename(held, name, **fds)))
    layer.publish(on_open=lambda path: path == "refs/heads/new" and layer.write("objects/01/23"))
    assert order == ["23", "cd", "pack-1.pack", "pack-1.idx", "new", "HEAD"]


@pytest.mark.parametrize("make", [lambda path: path.symlink_to("/etc/passwd"), os.mkfifo], ids=["link", "pipe"])
def test_a_file_that_is_swapped_during_a_pass_does_not_arrive(tmp_path, make):
    layer = Layer(tmp_path)
    with pytest.raises(OSError, match="it "):
        layer.publish(on_open=lambda path: ((layer.upper / path).unlink(), make(layer.upper / path)))
    assert list(layer.host.glob("refs/heads/*")) + list(layer.host.glob(".sandboxd*")) == []


def test_a_flood_or_a_moved_directory_waits_for_the_end(tmp_path, monkeypatch):
    layer = Layer(tmp_path)
    layer.publish(marks={"refs/heads": "tags"})
    for limit in ("MAX_ENTRIES", "MAX_PUBLISHED_BYTES"):
        with monkeypatch.context() as patch, pytest.raises(Refusal):
            patch.setattr(publishing, limit, 3)
            layer.publish()
    assert not (layer.host / "refs/heads/new").exists()
    layer.publish()
    assert (layer.host / "refs/heads/new").exists()


@pytest.mark.parametrize("theirs", ["logs/refs/heads/a/b", "refs/heads/a/b"], ids=["packed", "in a new directory"])
def test_a_ref_that_the_host_moves_during_a_pass_is_left_alone(tmp_path, theirs):
    layer = Layer(tmp_path)
    layer.write("refs/heads/a/b", "logs/refs/heads/a/b")
    (layer.host / "logs/refs/heads/a").mkdir(parents=True)
    layer.publish(on_open=lambda path: path == "objects/ab/cd" and layer.write(theirs, on_host=True), since_ns=0)
    assert not (layer.host / "refs/heads/new").exists()
    (layer.host / theirs).unlink()
    layer.publish(since_ns=0)
    assert (layer.host / "refs/heads/a/b").read_text() == (layer.upper / "refs/heads/a/b").read_text()


def test_a_pass_gives_way_to_the_hosts_lock_and_to_the_jails_packing(tmp_path):
    layer = Layer(tmp_path)
    layer.write("refs/heads/new.lock", on_host=True)
    with pytest.raises(Refusal, match="host is changing"):
        layer.publish()
    (layer.host / "refs/heads/new.lock").unlink()
    with pytest.raises(Refusal, match="being packed"):
        layer.publish(on_open=lambda path: layer.write("packed-refs"))
    assert not (layer.host / "refs/heads/new").exists()
    layer.publish()
    assert (layer.host / "refs/heads/new").exists()


@pytest.mark.parametrize("top", ["refs/inner", "reftable/inner"])
def test_no_repository_can_be_put_together_over_several_passes(tmp_path, top):
    """What one pass leaves on the host, the next does not see in a directory that the jail made."""
    layer = Layer(tmp_path)
    layer.write(f"{top}/objects/a.ref", f"{top}/refs/a.ref", f"{top}/commondir")
    layer.publish()
    assert (layer.host / "refs/heads/new").exists()
    assert not (layer.host / top / "objects").exists() and not (layer.host / top / "commondir").exists()


def test_a_ref_that_came_and_went_between_two_looks_is_a_change(tmp_path):
    layer = Layer(tmp_path)
    upper = ChangingTree(os.open(layer.upper, os.O_RDONLY))
    before = look_at(layer.tree, upper).state

    def is_noticed():
        layer.write("refs/heads/brief")
        (layer.upper / "refs/heads/brief").unlink()
        return look_at(layer.tree, upper).state != before

    assert look_at(layer.tree, upper).state == before
    eventually(is_noticed)  # the clock of files is coarse
    os.close(upper.fd)


def test_the_helper_works_within_the_runs_limits(root, daemon):
    def cgroups_of(name):
        found = set()
        for process in psutil.Process(daemon.process.pid).children(recursive=True):
            with suppress(OSError, psutil.Error):
                if process.name() == name:
                    found.add(Path(f"/proc/{process.pid}/cgroup").read_text())
        return found

    root.make_repository()
    with agent(root) as (do, _):
        do(COMMIT)
        arrives(root, do)
        eventually(lambda: cgroups_of("sandboxd-task") & cgroups_of("sandboxd-jail"))


@pytest.mark.parametrize("flags", [["--live"], ["--mount=../shared:rw"]])
def test_a_repository_far_down_a_direct_mount_keeps_its_hooks_and_configuration(root, flags):
    top = "." if "--live" in flags else "../shared"
    root.on_host(
        f"mkdir -p {top}; cd {top}; seq 600 | xargs mkdir; git init -q --template= far/down; mkdir far/down/.git/hooks"
    )
    root.run(f"cd {top}/far/down; touch written .git/hooks/post-commit; git config core.fsmonitor planted", *flags)
    assert root.on_host(f"cd {top}/far/down; ls; ls .git/hooks; grep planted .git/config || true") == "written\n"


def test_the_end_of_a_run_kills_its_helper_only_once_that_is_safe():
    async def end_a_run(ours, theirs):
        helper, kills = Child("helper", ours), []
        helper.kill = lambda: kills.append(True)
        errands = SimpleNamespace(spares=SimpleNamespace(take=lambda: asyncio.sleep(0, helper)))
        task = asyncio.create_task(live_commits._next_pass(errands, Ready()))
        await readable(theirs.fileno())
        Channel(theirs).receive(Ready)
        task.cancel()
        await readable(theirs.fileno())
        assert not kills
        Channel(theirs).send(Ready())
        await asyncio.wait([task])
        assert kills and task.cancelled()

    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(end_a_run(ours, theirs))
