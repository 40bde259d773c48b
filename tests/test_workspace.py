"""The host afterwards holds what the jail saw."""

import os
import signal
import struct
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.caller import ALICE

SNAPSHOT = r"""
    find . -path ./.git -prune -o -type f -printf '%p file %m %s %T@\n' -o -type l -printf '%p link %l\n' -o -printf '%p %y %m\n' | sort
    find . -path ./.git -prune -o -type f -readable -exec sha1sum {} + | sort
    git for-each-ref; git symbolic-ref -q HEAD; git ls-files --stage; git log --all --format=%H; git stash list
"""
paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
branches = st.sampled_from(["main", "x", "y/z"])
operations = st.one_of(
    st.builds("echo {} > {}".format, st.integers(0, 99), paths),
    st.builds("echo more >> {}".format, paths),
    st.builds("mkdir -p {}".format, paths),
    st.builds("rm -rf {}".format, paths),
    st.builds("mv -T {} {}".format, paths, paths),
    st.builds("mv -T {0} t; mv -T {1} {0}; mv -T t {1}".format, paths, paths),
    st.builds("rm -rf {1}; mv -T {0} {1}".format, paths, paths),
    st.builds("ln -sfT {} {}".format, paths, paths),
    st.builds("ln -fT {} {}".format, paths, paths),
    st.builds("chmod {} {}".format, st.sampled_from(["555", "700", "755", "1777"]), paths),
    st.builds("git checkout -qB {}".format, branches),
    st.builds("git checkout -q {}".format, branches),
    st.sampled_from(["git add -A; git commit -qm m", "git stash -q", "git gc -q --prune=now", "git reset -q --hard"]),
)
START = """
    mkdir -p a/a a/b b/a; for file in a/a/a a/a/b a/b/c a/c b/a/a b/b c; do echo $file > $file; done
    ln -s ../c b/c; git add -A; git commit -qm tree
"""


@settings(max_examples=120)
@given(script=st.lists(operations, min_size=4, max_size=14), uid=st.sampled_from([0, ALICE]))
def test_whatever_a_command_does_the_host_holds_what_the_jail_saw(new_caller, script, uid):
    caller = new_caller(uid)
    caller.make_repository()
    caller.on_host(START)
    seen = caller.output("{ " + "; ".join(script) + "; } >/dev/null 2>&1\n" + SNAPSHOT)
    assert caller.on_host("set +e" + SNAPSHOT + "git fsck --no-dangling --no-progress >&2") == seen
    assert caller.on_host(f"find . ! -uid {uid}") == ""


@contextmanager
def mounted_tmpfs(caller, size):
    """As the workspace, so that it is on another filesystem than the state directory."""
    options = f"size={size},mode=755,uid={caller.uid},gid={caller.uid}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "other", caller.workspace], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", caller.workspace], check=True)


@contextmanager
def flagged(path, flag):
    subprocess.run(["chattr", f"+{flag}", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["chattr", f"-{flag}", path], check=True)


def acl(entries):
    """Each is a kind, permissions and an id."""
    return struct.pack("I", 2) + b"".join(struct.pack("HHi", *entry) for entry in entries)


def waiting_layer(daemon, caller):
    [upper] = daemon.state.glob(f"runs/{caller.uid}/{caller.last_run()['id']}/staged/*/upper")
    return upper


def test_new_files_and_whole_directories_arrive_with_no_copy(anyone, daemon):
    anyone.on_host("mkdir -p deps/again; echo old > deps/again/file")
    script = "rm -r deps/again; mkdir -p deps/again deps/new/package/lib; ln -s lib deps/new/package/link;"
    anyone.run(script + "touch file deps/again/file deps/new/package/lib/file", "--stage")
    names = ("file", "deps/again/file", "deps/new/package", "deps/new/package/lib/file", "deps/new/package/link")
    upper = waiting_layer(daemon, anyone)
    inodes = [(upper / name).lstat().st_ino for name in names]
    assert "4 files written" in anyone.sandboxd("apply", anyone.last_run()["id"]).stderr
    assert [(anyone.workspace / name).lstat().st_ino for name in names] == inodes


def test_a_workspace_on_another_filesystem_gets_copies_or_if_full_nothing(anyone):
    with mounted_tmpfs(anyone, "1M"):
        anyone.output("mkdir -p new/inner; echo one > new/inner/file; head -c 600K /dev/zero > ballast")
        done = anyone.run("echo two > new/inner/file; head -c 600K /dev/zero > new/large")
        assert (done.returncode, "No space left" in done.stderr) == (125, True)
        assert anyone.on_host("cat new/inner/file; rm ballast; ls -A . new") == "one\n.:\nnew\n\nnew:\ninner\n"
        assert anyone.sandboxd("apply", anyone.last_run()["id"]).returncode == 0
        assert anyone.on_host("cat new/inner/file; ls new") == "two\ninner\nlarge\n"


def test_new_files_take_their_directorys_group_and_default_acl(alice):
    alice.groups = [team := 42000]
    alice.on_host("mkdir grouped listed")
    alice.run("for top in grouped listed; do mkdir -p $top/a/b; touch $top/a/b/file; done", "--stage")
    # Only now, so that the jail's files have neither.
    alice.on_host(f"chgrp {team} grouped; chmod g+s grouped")
    entries = [(0x01, 7, -1), (0x04, 5, -1), (0x08, 7, team), (0x10, 7, -1), (0x20, 5, -1)]
    os.setxattr(alice.workspace / "listed", "system.posix_acl_default", acl(entries))
    assert alice.sandboxd("apply", alice.last_run()["id"]).returncode == 0
    assert alice.on_host("stat -c %g grouped/a/b grouped/a/b/file").split() == [str(team)] * 2
    assert os.listxattr(alice.workspace / "listed/a/b/file") == ["system.posix_acl_access"]


def test_a_new_file_and_one_that_it_replaces_stay_linked(root):
    root.on_host("touch old")
    root.output("touch new; ln -f new old")
    assert (root.workspace / "new").samefile(root.workspace / "old")


def test_a_file_that_is_replaced_keeps_its_group_and_attributes(alice):
    alice.groups = [team := 42000]
    alice.on_host(f"echo old > file; chgrp {team} file")
    os.setxattr(file := alice.workspace / "file", "user.note", b"kept")
    alice.output("echo new > next; mv next file")
    assert (file.read_text(), file.stat().st_gid, os.getxattr(file, "user.note")) == ("new\n", team, b"kept")


def test_new_files_in_a_directory_that_only_an_acl_opens(alice, root):
    root.on_host(f"mkdir {alice.workspace}/roots")
    entries = [(0x01, 7, -1), (0x02, 7, ALICE), (0x04, 5, -1), (0x10, 7, -1), (0x20, 5, -1)]
    os.setxattr(alice.workspace / "roots", "system.posix_acl_access", acl(entries))
    alice.output("touch roots/file")
    assert alice.on_host("ls roots") == "file\n"


def test_a_failed_apply_resumes_into_a_directory_that_the_host_has_made_since(root):
    root.on_host("touch old")
    root.run("rm old; mkdir -p out/new; touch added out/new/jails", "--stage")
    run = root.last_run()["id"]
    with flagged(root.workspace / "old", "i"):
        assert "cannot delete old" in root.sandboxd("apply", "--force", run).stderr
    assert "partly applied" in root.sandboxd("discard", run).stderr
    root.on_host("mkdir -p out/new; touch out/new/hosts")
    assert root.sandboxd("apply", run).returncode == 0
    assert root.on_host("find . -type f | sort").split() == ["./added", "./out/new/hosts", "./out/new/jails"]


def test_an_apply_that_failed_after_emptying_the_layer_is_finished(root, daemon):
    root.run("touch file", "--stage")
    run, upper = root.last_run()["id"], waiting_layer(daemon, root)
    with flagged(root.workspace, "a"):  # the holding directory cannot be removed
        assert root.sandboxd("apply", run).returncode == 125
    assert os.listdir(upper) == []
    assert (root.sandboxd("apply", run).returncode, root.on_host("ls -A")) == (0, "file\n")


def test_odd_names_modes_and_sparse_files(anyone):
    script = r"""
        printf x > "$(printf 'bad\377name')"; printf x > 'new
line'; printf x > ./-rf; mkdir -p shut/in; echo x > shut/in/file; chmod 0 shut/in/file shut/in shut
        truncate -s 5G sparse; printf end >> sparse; echo x > one; ln one two
    """
    anyone.output(script)
    at = anyone.workspace
    assert set(os.listdir(bytes(at))) == {b"bad\xffname", b"new\nline", b"-rf", b"shut", b"sparse", b"one", b"two"}
    assert ((at / "shut/in/file").read_text(), (at / "shut").stat().st_mode & 0o777) == ("x\n", 0)
    assert ((at / "sparse").stat().st_size, (at / "sparse").stat().st_blocks < 100) == ((5 << 30) + 3, True)
    assert (at / "one").samefile(at / "two")


def test_a_tree_too_deep_is_withheld_and_the_rest_applied(root):
    done = root.run('echo x > file; python3 -c \'import os\nfor _ in range(3000): os.mkdir("d"); os.chdir("d")\'')
    assert (done.returncode, "over 200 levels" in done.stderr, (root.workspace / "file").exists()) == (0, True, True)
    assert root.on_host("find d | wc -l") == "200\n"


def test_the_host_sees_changes_only_at_the_end_unless_live(anyone):
    for flags, name in (([], "staged"), (["--live"], "live")):
        with anyone.running(f"touch {name}; echo ready; read x", *flags) as client:
            assert (anyone.workspace / name).exists() == bool(flags)
            client.communicate("\n")
        assert (anyone.workspace / name).stat().st_uid == anyone.uid


def test_roots_changes_belong_to_the_workspaces_owner(root, alice):
    root.output("mkdir new; touch new/file", cwd=alice.workspace)
    assert alice.on_host("find . -printf '%U\\n'").split() == [str(ALICE)] * 3


@pytest.mark.parametrize("flags", [[], ["--live"]], ids=["staged", "live"])
def test_git_commit_needs_no_set_up_even_in_a_linked_worktree(anyone, flags):
    anyone.make_repository()
    anyone.on_host("git worktree add -q ../linked -b topic; rm ~/.gitconfig")
    for directory, branch in ((anyone.workspace, "main"), (anyone.top / "linked", "topic")):
        done = anyone.run(f"echo {branch} > new; git add .; git commit -qm second", *flags, cwd=directory)
        assert (done.returncode, done.stderr) == (0, "")
        assert anyone.on_host(f"git show {branch}:new; git -C {directory} status --short") == f"{branch}\n"


def test_a_moved_submodule_keeps_its_pointer_and_history(root):
    root.make_repository()
    root.on_host("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib deps/lib")
    root.output("git -C deps/lib commit -q --allow-empty -m inner; mv deps vendor")
    assert root.on_host(
        "cat vendor/lib/.git; git --git-dir .git/modules/deps/lib --work-tree . log -1 --format=%s"
    ) == ("gitdir: ../../.git/modules/deps/lib\ninner\n")


def test_a_filesystem_mounted_inside_the_workspace_is_staged_too(root):
    root.on_host("mkdir cache ../disk; echo old > ../disk/file; mount --bind ../disk cache")
    try:
        assert root.output("cat cache/file; echo new > cache/file") == "old\n"
        assert (root.top / "disk/file").read_text() == "new\n"
    finally:
        root.on_host("umount cache")


def test_staged_changes_wait_for_a_decision(alice, bob):
    for command, is_applied in (("discard", False), ("apply", True)):
        assert "waiting for `sandboxd apply" in alice.run("touch file", "--stage").stderr
        run = alice.last_run()["id"]
        assert bob.sandboxd(command, run).returncode == 125
        assert not (alice.workspace / "file").exists()
        assert alice.sandboxd(command, run).returncode == 0
        assert (alice.workspace / "file").exists() == is_applied
        assert "no changes waiting" in alice.sandboxd("apply", run).stderr


def test_what_the_host_wrote_meanwhile_is_not_lost(anyone):
    anyone.on_host("echo old > shared")
    with anyone.running("echo jail > shared; touch other; echo same > twin; echo ready; read x") as client:
        anyone.on_host("sleep 0.02; echo host > shared; echo same > twin")
        said = client.communicate("\n")[1]
    assert (client.returncode, "the host changed shared meanwhile" in said) == (125, True)
    assert anyone.on_host("cat shared; ls") == "host\nshared\ntwin\n"
    assert anyone.sandboxd("apply", anyone.last_run()["id"]).returncode == 125
    assert anyone.sandboxd("apply", "--force", anyone.last_run()["id"]).returncode == 0
    assert anyone.on_host("cat shared; ls") == "jail\nother\nshared\ntwin\n"


@pytest.mark.parametrize("meanwhile", ["rm src/file", "mv src/file src/renamed", "rm -r src"])
def test_an_edit_of_a_file_that_the_host_has_removed_is_a_conflict(anyone, meanwhile):
    anyone.on_host("mkdir src; echo old > src/file")
    anyone.run("echo more >> src/file", "--stage")
    anyone.on_host(f"sleep 0.02; {meanwhile}")
    assert "the host changed src/file meanwhile" in anyone.sandboxd("apply", run := anyone.last_run()["id"]).stderr
    assert anyone.sandboxd("apply", "--force", run).returncode == 0
    assert anyone.on_host("cat src/file") == "old\nmore\n"


def test_a_rename_in_the_jail_and_a_git_gc_on_the_host_are_no_conflict(anyone):
    anyone.make_repository()
    anyone.run("mv tracked renamed; ln renamed linked; touch .git/objects/??/*", "--stage")
    anyone.on_host("sleep 0.02; touch unrelated; git repack -adq")
    assert anyone.sandboxd("apply", anyone.last_run()["id"]).returncode == 0


def test_the_diff_warns_of_conflicts_and_of_modes_that_git_does_not_keep(root):
    root.on_host("mkdir dir; echo old > shared; touch private; chmod 600 private")
    root.run("echo jail > shared; chmod 666 private; chmod 777 dir", "--stage")
    root.on_host("sleep 0.02; echo host > shared")
    lines = root.sandboxd("diff", root.last_run()["id"]).stdout.splitlines()
    assert [line for line in lines if line.startswith("#")] == [
        "# conflict: the host changed shared meanwhile",
        "# the mode of dir changes from 755 to 777",
        "# the mode of private changes from 600 to 666",
    ]


def test_a_git_status_on_the_host_is_no_conflict(root):
    root.make_repository()
    with root.running("echo two > tracked; git commit -qam second; echo ready; read x") as client:
        root.on_host("sleep 0.02; git update-index --really-refresh --force-write-index")
        client.communicate("\n")
    assert (client.returncode, root.on_host("git status --short; git log -1 --format=%s")) == (0, "second\n")


@pytest.mark.parametrize("phase", ["preparing", "committing"])
def test_applying_resumes_when_its_helper_is_killed(alice, phase):
    alice.on_host("mkdir old; cd old; seq 4000 | xargs touch")
    with alice.running("mv old new; cd new; seq 4001 8000 | xargs touch; echo ready; read x") as client:
        client.stdin.close()
        sign = ".sandboxd-*/*" if phase == "preparing" else "new/*"
        while not any(alice.workspace.glob(sign)):
            pass
        everyone = psutil.process_iter(["name", "uids"])
        [helper] = [p for p in everyone if p.info["name"] == "sandboxd-task" and p.info["uids"].real == ALICE]
        helper.send_signal(signal.SIGKILL)
        client.wait(30)
    assert subprocess.getoutput(f"cd {alice.workspace}; ls -A; ls new | wc -l") == "new\n8000"


def test_a_directory_that_both_sides_made_keeps_what_each_put_there(root):
    with root.running("mkdir out; touch out/jails; echo ready; read x") as client:
        root.on_host("sleep 0.02; mkdir out; touch out/hosts")
        client.communicate("\n")
    assert (client.returncode, root.on_host("ls out")) == (0, "hosts\njails\n")


def test_two_runs_that_made_the_same_deep_file_conflict(root):
    root.run("mkdir -p out/a/b; echo first > out/a/b/file", "--stage")
    root.sandboxd("diff", first := root.last_run()["id"])
    with root.running("sleep 0.02; mkdir -p out/a/b; echo second > out/a/b/file; echo ready; read x") as client:
        assert root.sandboxd("apply", first).returncode == 0
        assert "the host changed out/a/b/file meanwhile" in client.communicate("\n")[1]
    assert root.on_host("cat out/a/b/file") == "first\n"


@pytest.mark.parametrize("meanwhile", ["mv ../results out", "chmod 700 old"])
def test_what_the_host_moved_in_or_locked_is_a_conflict(root, meanwhile):
    root.on_host("mkdir old ../results; touch ../results/data")
    with root.running("mkdir out; touch old/new; echo ready; read x") as client:
        root.on_host(f"sleep 0.02; {meanwhile}")
        assert "nothing was applied" in client.communicate("\n")[1]


def test_a_workspace_that_a_group_shares(alice, bob):
    team = 42000
    alice.groups = bob.groups = [team]
    bob.on_host(f"umask 2; chgrp {team} .; chmod 2770 .; mkdir build src; echo old > src/file")
    alice.output("echo new > src/file; touch src/added; rmdir build; mkdir build", cwd=bob.workspace, umask=0o022)
    assert bob.on_host("cat src/file; stat -c %g src/*") == f"new\n{team}\n{team}\n"


def test_a_clone_that_borrows_objects_works(alice):
    alice.make_repository()
    alice.on_host("git clone -q --shared . ../borrower")
    assert alice.output("git log --format=%s", cwd=alice.top / "borrower") == "first\n"


@settings(max_examples=25)
@given(
    script=st.lists(operations.filter(lambda line: "git" not in line and "chmod" not in line), min_size=3, max_size=8)
)
def test_the_diff_names_every_file_that_applying_changes(new_caller, script):
    def files():
        found = (path for path in caller.workspace.rglob("*") if path.is_symlink() or path.is_file())
        return {
            str(p.relative_to(caller.workspace)): os.readlink(p) if p.is_symlink() else p.read_text() for p in found
        }

    caller = new_caller(ALICE)
    caller.on_host(START.partition("git add")[0])
    before = files()
    caller.run("touch marker; " + "; ".join(script), "--stage")
    patch = caller.sandboxd("diff", run := caller.last_run()["id"]).stdout
    assert files() == before and caller.sandboxd("apply", run).returncode == 0
    named = {word[2:] for line in patch.splitlines() if line.startswith("diff --git") for word in line.split()[2:]}
    assert {path for path, _ in before.items() ^ files().items()} <= named


def test_the_diff_is_a_patch_that_git_takes(anyone, bob):
    anyone.make_repository()
    anyone.on_host(
        "mkdir old; echo a > old/file; echo b > doomed; git add .; git commit -qm more; git clone -q . ../twin"
    )
    script = r"""echo two >> tracked; chmod +x tracked; mv old new; rm doomed; printf 'no newline' > 'odd "name"
+'; ln -s tracked link; git add -A; git commit -qm work; echo evil > .git/hooks/pre-push"""
    anyone.run(script, "--stage")
    run = anyone.last_run()["id"]
    assert bob.sandboxd("diff", run).returncode == 125
    (anyone.top / "patch").write_text(patch := anyone.sandboxd("diff", run).stdout)
    assert "files of git's history change in .git" in patch and "evil" not in patch
    anyone.sandboxd("apply", run)
    assert anyone.on_host("git -C ../twin apply --index ../patch; git -C ../twin write-tree") == anyone.on_host(
        "git write-tree"
    )


def test_a_diff_for_a_log_cannot_hide_lines(root):
    root.run(r"printf 'evil\r\033[2Kfine ##[error]x\n' > file; head -c 9 /dev/zero > binary", "--stage")
    shown = root.sandboxd("diff", root.last_run()["id"], env={"GITHUB_ACTIONS": "true"}).stdout
    assert r"+evil\r\x1b[2Kfine # #[error]x" in shown and "Binary files /dev/null and b/binary differ" in shown


def test_the_diff_shows_edits_in_a_directory_disguised_as_gits_and_a_file_that_a_move_replaces(root):
    root.on_host("mkdir objects a b; echo old > objects/model.py; echo moved > a/f; echo lost > b/f")
    root.run("touch HEAD; mkdir refs; echo evil > objects/model.py", "--stage")
    assert "+evil" in root.sandboxd("diff", root.last_run()["id"]).stdout
    root.run("rm -r b; mv a b", "--stage")
    assert "-lost" in root.sandboxd("diff", root.last_run()["id"]).stdout
