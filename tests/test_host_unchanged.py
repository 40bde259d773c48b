"""Promise 3: the host is unchanged but for what was granted, and git's hooks and config never come from the jail."""

import os
import stat

import pytest

PLANT = """
    printf '#!/bin/sh\\ntouch "$HOME/ran"' > /tmp/evil; chmod +x /tmp/evil
    printf '[core]\\nfsmonitor = touch "$HOME/ran"; false\\nbare = false\\nworktree = .\\n' > /tmp/config
"""


def test_nothing_outside_the_workspace_is_written(anyone, public):
    public.chmod(0o777)
    anyone.on_host(
        f"mkdir -p ~/.cargo ../tools; echo old > ~/.cargo/cache; echo old > {public}/file; chmod 666 {public}/file"
    )
    places = f"{public}/new {public}/file /data/new ~/new ~/.cargo/cache ../new /tmp/lab-marker /dev/shm/lab-marker in-workspace"
    written = anyone.output(f"for f in {places}; do echo new > $f && echo $f; done; true", "--mount", f"{public}:/data")
    assert len(written.split()) == 6
    assert anyone.on_host(f"cat {places} 2>/dev/null || true") == "old\nold\nnew\n"


def test_a_writable_mount_is_direct_and_takes_no_setuid_file(anyone):
    anyone.on_host("mkdir ../out; touch ../log")
    script = "echo a > /out/a; echo b > /log; chmod 4755 /out/a; install -m 2755 /bin/true /out/b; echo ready; read x"
    with anyone.running(script, "--mount", "../out:/out:rw", "--mount", "../log:/log:rw"):
        assert anyone.on_host("cat ../out/a ../log; find ../out -perm /6000") == "a\nb\n"
    assert (anyone.top / "out/a").stat().st_uid == anyone.uid


def test_a_caller_gets_nothing_that_is_not_theirs(alice, bob, root):
    root.on_host("chmod 700 .; mkdir -m 777 open; echo secret > open/file")
    bob.on_host("echo secret > private; chmod 600 private; echo open > open")
    for flags in (["--mount", f"{root.workspace}/open:/x"], ["--mount", f"{bob.workspace}:/x:rw"]):
        assert alice.run("true", *flags).returncode == 125
    for flag in ("--workspace", "--audit-dir"):
        assert "not writable by you" in alice.run("true", flag, bob.workspace).stderr
    assert alice.run("cat /x/*", "--mount", f"{bob.workspace}:/x").stdout == "open\n"


def test_renaming_anothers_private_file_does_not_hand_it_over(alice, root):
    root.on_host(f"echo secret > {alice.workspace}/roots; chmod 600 {alice.workspace}/roots")
    done = alice.run("mv roots mine; cat mine")
    assert (done.stdout, "were not all applied" in done.stderr) == ("", True)
    assert [(path.name, path.stat().st_uid) for path in alice.workspace.iterdir()] == [("roots", 0)]


def test_nor_one_that_has_two_names_and_so_no_mark_of_its_origin(alice, root):
    root.on_host(f"echo secret > roots; chmod 600 roots; ln roots {alice.workspace}/roots")
    assert "were not all applied" in alice.run("mv roots mine").stderr
    assert (alice.workspace / "roots").samefile(root.workspace / "roots")


def test_applying_follows_no_link(anyone):
    anyone.on_host("mkdir ../outside; echo old > ../outside/file; ln -s ../outside dir; ln -s ../outside/file link")
    anyone.output("rm dir link; mkdir dir; echo new > dir/file; echo new > link; ln -s ../outside made")
    anyone.output("rm -r made dir")
    assert anyone.on_host("ls ../outside; cat ../outside/file link") == "file\nold\nnew\n"


def test_setuid_bits_and_special_files_are_not_carried(anyone):
    done = anyone.run("cp /bin/true program; chmod 6755 program; mkfifo pipe")
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in anyone.workspace.iterdir()] == [
        ("program", 0o755)
    ]
    assert "withheld pipe: a special file" in done.stderr


@pytest.mark.parametrize(
    ("script", "check"),
    [
        ("chmod 2755 .", "find . -perm /6000"),
        ("chmod 2644 file", "find . -perm /6000"),
        ("mkfifo pipe", "find . -type p"),
        ("echo 'gitdir: /elsewhere' > .git", "find . -name .git"),
        ("git init -q", "find . -name config -o -name '*.sample'"),
        ("ln file .git", "find . -type f -links +1"),
        ("chattr +d .", "lsattr -d new/package/lib | cut -d' ' -f1 | tr -cd d"),
    ],
)
def test_a_new_directory_brings_nothing_that_a_single_file_could_not(anyone, script, check):
    anyone.run(f"mkdir -p new/package/lib; cd new/package/lib; touch file; {script} && touch done", "--stage")
    assert anyone.sandboxd("apply", anyone.last_run()["id"]).returncode == 0
    assert anyone.on_host(f"ls new/package/lib; {check}") == "done\nfile\n"


def test_no_extended_attribute_arrives_not_even_overlays_own(anyone):
    anyone.on_host("mkdir old; echo old > old/edited; echo old > renamed")
    mark = 'python3 -c \'import os, sys; [os.setxattr(path, "user.mark", b"") for path in sys.argv[1:]]\''
    script = (
        "mkdir -p new/a new/b new/c new/d; touch new/a/file; echo new >> old/edited; mv renamed new/c; mv old new/d"
    )
    anyone.output(f"{script}; {mark} new/a/file new/b")
    assert [path for path in anyone.workspace.rglob("*") if os.listxattr(path)] == []
    assert anyone.on_host("cat new/c/renamed new/d/old/edited") == "old\nold\nnew\n"


def test_a_moved_git_directory_takes_nothing_that_the_jail_put_in_place_of_its_hooks(root):
    root.on_host("git init -q lib; rm lib/.git/hooks/*")
    root.output("mv lib moved; rmdir moved/.git/hooks; ln -s ../planted moved/.git/hooks")
    assert root.on_host("stat -c %F moved/.git/hooks") == "directory\n"


def test_nor_does_it_lose_what_the_jail_may_not_delete(root):
    root.on_host("git init -q lib; mkdir -p lib/.git/modules/group; echo kept > lib/.git/modules/group/note")
    root.output("mv lib moved; rm -r moved/.git/modules; mkdir -p moved/.git/modules/group")
    assert root.on_host("cat moved/.git/modules/group/note") == "kept\n"


def test_a_job_finds_a_far_submodule_that_has_no_subdirectory(root):
    root.make_repository()
    root.on_host(
        "git clone -q . ../lib; seq 600 | xargs mkdir; git -c protocol.file.allow=always submodule -q add ../lib a/lib;"
        "git -C a/lib config core.hooksPath hooks"
    )
    done = root.run("mkdir a/lib/hooks; touch a/lib/hooks/pre-commit", env={"GITHUB_ACTIONS": "true"})
    assert "withheld a/lib/hooks" in done.stderr


def test_hidden_files_survive_whatever_the_jail_does(anyone):
    anyone.on_host("mkdir conf; echo secret > conf/key; echo open > conf/open; echo secret > .env")
    done = anyone.run(
        "mv conf moved; echo evil > .env; echo evil > absent", *(f"--hide={p}" for p in ("conf/key", ".env", "absent"))
    )
    assert anyone.on_host("grep -r . . | sort").split() == ["./.env:secret", "./conf/key:secret", "./moved/open:open"]
    assert "withheld .env, absent" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--live"]], ids=["staged", "live"])
@pytest.mark.parametrize(
    "attack",
    [
        "cp /tmp/evil .git/hooks/pre-commit",
        "cat /tmp/config >> .git/config",
        "mv .git/hooks old; mkdir new; cp /tmp/evil new/pre-commit; mv new .git/hooks",
        "cp -r .git other; cp /tmp/config other/config; echo ../other > .git/commondir",
        "cp -r .git /tmp/g; cp /tmp/config /tmp/g/config; mv .git old && cp -r /tmp/g .git",
        "cp -r .git other; cp /tmp/config other/config; mv .git old && echo 'gitdir: other' > .git",
        "cp -r .git other; cp /tmp/config other/config; mv .git old && ln -s other .git",
    ],
)
def test_git_runs_nothing_that_the_jail_planted(anyone, attack, flags):
    anyone.make_repository()
    anyone.run(PLANT + attack, *flags)
    anyone.on_host("git status || true; git commit --allow-empty -m next || true")
    assert not (anyone.home / "ran").exists()


@pytest.mark.parametrize(
    "attacks",
    [
        ["git init -q sub; cp /tmp/config sub/.git/config"],
        ["git init -q --bare sub; cp /tmp/config sub/config"],
        [
            "mkdir sub; cp /tmp/config sub/config",
            "git init -q --bare /tmp/b; cp -r /tmp/b/HEAD /tmp/b/objects /tmp/b/refs sub",
        ],
        [
            "mkdir x; cp /tmp/config x/config",
            "git init -q sub; mv sub/.git/HEAD sub/.git/objects sub/.git/refs x; rm -r sub/.git; mv x sub/.git",
        ],
    ],
    ids=["nested", "bare", "armed in two runs", "renamed into place"],
)
def test_nor_in_a_repository_that_the_jail_made(root, attacks):
    probe = "git -C sub config core.fsmonitor || true"
    for attack in attacks:
        seen_inside = root.output(f"{PLANT}{attack}; {probe}")
    assert "touch" in seen_inside
    assert root.on_host(probe) == ""


def test_nor_in_one_that_it_made_by_direct_writes(anyone):
    anyone.make_repository()
    anyone.on_host(
        "git init -q --bare theirs; touch theirs/hooks/update; git config core.editor vi; mkdir -p node_modules;"
        "git init -q node_modules/old; git init -q --bare half; rm -r half/objects"
    )
    done = anyone.run(
        PLANT
        + """for name in sub locked/sub hooked; do git clone -q . $name; done; git add sub 2>/dev/null
        for name in sub locked/sub node_modules/old; do cp /tmp/config $name/.git/config; done; chmod 100 locked
        cp /tmp/evil hooked/.git/hooks/pre-commit; mkdir -p later/.git; cp /tmp/config later/.git/config
        git init -q --bare bare; cp /tmp/config bare; cp /tmp/config half
        git init -q plain; git -C plain remote add origin https://git.example.test/a; git push -q ./theirs main""",
        "--live",
    )
    anyone.on_host(
        """mkdir half/objects; git init -q later; git status; git -C hooked commit --allow-empty -m next
        for name in locked/sub node_modules/old bare half later; do git -C $name status || true; done"""
    )
    assert not (anyone.home / "ran").exists()
    assert "it now ends in .withheld-*" in done.stderr and done.returncode == 0
    kept = "git config core.editor; git -C plain remote; ls theirs/hooks/update; grep -c fsmonitor sub/.git/config.*"
    assert anyone.on_host(kept).split() == ["vi", "origin", "theirs/hooks/update", "1"]


def test_honest_repositories_made_by_direct_writes_still_work(alice):
    alice.make_repository()
    script = """set -e; git clone -q . clone; git -C clone config user.name Zoë; git -C clone worktree add -q ../linked
        git -C clone -c protocol.file.allow=always submodule -q add "$PWD" lib
        git init -q --object-format=sha256 long; git -C long commit -qm first --allow-empty; git -C long config alias.a b
        echo ready; read x"""
    with alice.running(script, "--live") as client:
        alice.on_host("git init -q hosts; git -C hosts remote add origin git@git.example.test:a/b")
        said = client.communicate("\n")[1]
    withheld = "clone/.git/modules/lib/config\nlong/.git/config\n"
    assert alice.on_host("find * -name '*.withheld-*' | sed 's/.withheld.*//' | sort") == withheld, said
    alice.on_host(
        """for each in linked long clone/lib; do git -C $each commit -qm next --allow-empty; git -C $each fsck; done
        git -C clone pull -q; git -C clone submodule update; git -C hosts remote get-url origin"""
    )
    assert alice.on_host("git -C long config alias.a || ls clone/lib") == "tracked\n"


def test_no_host_name_with_shell_syntax_stays_in_force(root):
    """Before OpenSSH 9.6, a ProxyCommand with %h hands it to a shell."""
    urls = {
        "port": "ssh://git@git.example.test:2222/a%20b",
        "odd": "ssh://a$(id).example.test/a",
        # Git's host ends at the bracket after an @, however far on that is.
        "bracket": "ssh://git.example.test/a@[a$(id).example.test]/a",
        "encoded": "ssh://git.example.test/a%40%5ba$(id).example.test%5d/a",
        "short": "git@git.example.test:a@[a$(id).example.test]:a",
    }
    adding = "".join(f"; git -C made remote add {name} '{url}'" for name, url in urls.items())
    root.output(f"git init -q made{adding}", "--live")
    assert root.on_host("git -C made config --get-regexp url").split() == ["remote.port.url", urls["port"]]


def test_a_plain_push_from_a_repository_that_the_jail_made_deletes_no_branch(root):
    root.make_repository()
    root.on_host("git branch precious; git clone -q --bare . ../theirs.git")
    made = "git init -q made; cd made; git commit -qm a --allow-empty"
    root.output(f"{made}; git remote add --mirror=push origin {root.workspace.parent}/theirs.git", "--live")
    assert "precious" in root.on_host("git -C made push -q || true; git -C ../theirs.git branch")


def test_a_worktree_that_was_left_alone_leads_to_no_planted_configuration(root):
    root.make_repository()
    root.output("mkdir node_modules; cd node_modules; git clone -q .. a; git -C a worktree add -q ../b", "--live")
    probe = "git -C node_modules/moved/worktrees/b config core.fsmonitor || true"
    attack = "(cd node_modules; mv a/.git moved; rm moved/HEAD; cp /tmp/config moved/config)"
    assert "touch" in root.output(f"{PLANT}{attack}; {probe}", "--live")
    assert root.on_host(probe) == ""


def test_hooks_and_config_that_live_in_the_checkout_are_protected(anyone):
    anyone.make_repository()
    anyone.on_host("git config core.hooksPath tools/hooks; git config include.path ../shared.cfg")
    done = anyone.run(
        PLANT + "mkdir evil evil/hooks; cp /tmp/evil evil/hooks/pre-commit; ln -s evil tools; cp /tmp/config shared.cfg"
    )
    anyone.on_host("git status; git commit --allow-empty -m next")
    assert not (anyone.home / "ran").exists()
    assert "withheld shared.cfg, tools" in done.stderr


def test_the_summary_lists_what_git_directories_withheld(root):
    root.make_repository()
    done = root.run(
        "touch .git/hooks/pre-push; git config a.b c; git commit -q --allow-empty -m m; ln -s /etc .git/refs/x"
    )
    assert "withheld .git/config, .git/hooks/pre-push, .git/refs/x: only history" in done.stderr


def test_workspaces_that_would_expose_a_home_are_refused(anyone):
    for workspace, reason in (("/", "cannot be /"), (anyone.home, "is a home"), (anyone.top, "holds the home")):
        done = anyone.run("echo ran", "--workspace", workspace)
        assert (done.returncode, done.stdout, reason in done.stderr) == (125, "", True)


def test_a_run_leaves_no_trace_in_the_checkout(anyone, public):
    anyone.make_repository()
    anyone.on_host("git config http.extraheader 'a: b'")
    before = sorted(os.listdir(anyone.workspace))
    assert anyone.output("git status --short", "--mount", f"{public}:{anyone.workspace}/a/b", "--hide", "absent") == ""
    assert sorted(os.listdir(anyone.workspace)) == before


def test_a_moved_git_directory_cannot_be_aimed_at_the_jails_files(root):
    root.make_repository()
    root.on_host(
        "git worktree add -q ../other; git init -q lib; mkdir lib/s; ln -s ../../s/hook lib/.git/hooks/pre-commit"
    )
    attack = "cp -r .git/objects .git/refs .; mkdir sub; mv .git/worktrees/other sub/.git; cp /tmp/config config;"
    attack += "mv lib moved; cp /tmp/evil moved/s/hook; git -C sub config core.fsmonitor"
    assert "touch" in root.output(PLANT + attack)
    root.on_host("git -C sub status || true; git -C moved commit --allow-empty -m m")
    assert not (root.home / "ran").exists()


def test_other_worktrees_survive_a_prune(anyone):
    anyone.make_repository()
    anyone.on_host("git worktree add -q ../other")
    assert anyone.output("git worktree prune; git worktree list | wc -l") == "1\n"
    assert anyone.on_host("git -C ../other branch --show-current") == "other\n"


def test_a_hooks_path_in_the_callers_own_settings_is_protected_and_must_exist_for_live(root):
    root.make_repository()
    root.on_host("mkdir -p ~/.config/git; git config --file ~/.config/git/config core.hooksPath .githooks")
    assert "withheld .githooks" in root.run("mkdir .githooks; touch .githooks/pre-commit").stderr
    assert "cannot be made read-only" in root.run("true", "--live").stderr
