"""git against real servers, over HTTPS and SSH."""

import os
import subprocess
import time

import pytest

from lab.git import git_server
from lab.system import add_account
from tests.company import forget_trust_variables
from tests.test_firewall_traffic import WITH_AND_WITHOUT_PROXY

ALLOW = ("--allow-domains", "git.test")
GIT_UID = 41009


@pytest.fixture
def served(root, public):
    """Two bare repositories: app.git has lib.git as a submodule."""
    root.make_repository()
    root.on_host(
        f"""git clone -q --bare . {public}/lib.git; git -c protocol.file.allow=always submodule -q add {public}/lib.git lib
        git config --file .gitmodules submodule.lib.url ../lib.git; git commit -qam lib; git clone -q --bare . {public}/app.git"""
    )
    return public


def subject(repository, branch):
    command = ["git", "--git-dir", repository, "log", "-1", "--format=%s", branch]
    return subprocess.check_output(command, text=True).strip()


@WITH_AND_WITHOUT_PROXY
def test_clone_with_submodules_and_push_over_https(alice, internet, served, etc, setup):
    internet.site("git.test", git_server(served))
    forget_trust_variables(alice, internet)
    script = f"""{setup} set -e; git clone -q --recurse-submodules https://git.test/app.git; cd app; cat lib/tracked
        head -c 3M /dev/urandom > large; git add large; git commit -qm pushed; git push -q"""
    assert alice.output(script, *ALLOW) == "one\n"
    assert subject(served / "app.git", "main") == "pushed"


def test_a_linked_worktree_and_a_submodule_fetch_commit_and_push(anyone, internet, served):
    internet.site("git.test", git_server(served))
    anyone.on_host(
        """git clone -q https://git.test/app.git .; git worktree add -q ../linked -b topic
        git -C ../linked submodule -q update --init"""
    )
    script = """set -e; git fetch -q; cd lib; git fetch -q; git commit -q --allow-empty -m inner
        git push -q origin HEAD:refs/heads/topic; cd ..; git commit -qam outer; git push -q origin topic"""
    anyone.output(script, *ALLOW, cwd=anyone.top / "linked")
    assert (subject(served / "app.git", "topic"), subject(served / "lib.git", "topic")) == ("outer", "inner")
    assert anyone.on_host("cd ../linked; git status --short; git -C lib log -1 --format=%s") == "inner\n"


def test_a_submodule_first_checked_out_in_the_jail_arrives_as_files(alice, internet, served):
    internet.site("git.test", git_server(served))
    alice.on_host("git clone -q https://git.test/app.git .")
    done = alice.run("git submodule -q update --init && cat lib/tracked", *ALLOW)
    assert (done.stdout, "withheld lib/.git" in done.stderr) == ("one\n", True)
    assert alice.on_host("cat lib/tracked; git status --short") == "one\n"


@pytest.fixture
def ssh_server(alice, internet, served, etc):
    """A real sshd with made-up keys. Alice's is ~/key, and the system knows the server's."""
    add_account("alice", alice.uid, alice.home)
    add_account("repos", GIT_UID, served, "/usr/bin/git-shell")
    alice.on_host("ssh-keygen -q -t ed25519 -N '' -f ~/key")
    (etc / "ssh").mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", etc / "ssh/host"], check=True)
    (etc / "ssh/ssh_known_hosts").write_text(f"git.test {(etc / 'ssh/host.pub').read_text()}")
    (etc / "ssh/authorized").write_text((alice.home / "key.pub").read_text())
    (etc / "ssh/sshd_config").write_text("HostKey /etc/ssh/host\nAuthorizedKeysFile /etc/ssh/authorized\n")
    subprocess.run(["chown", "-R", str(GIT_UID), served], check=True)
    os.makedirs("/run/sshd", exist_ok=True)
    site = internet.site("git.test")
    site.listen(22, lambda sock: subprocess.run(["/usr/sbin/sshd", "-i"], stdin=sock, stdout=sock, check=False))
    return site


@pytest.mark.heavy
def test_ssh_needs_a_rule_for_its_port_and_fails_at_once_without(alice, ssh_server, served):
    key = ("--mount", "~/key:~/.ssh/id_ed25519")
    clone = "git clone -q --recurse-submodules repos@git.test:app.git"
    started = time.monotonic()
    refused = alice.run(clone, *key, *ALLOW)
    assert time.monotonic() - started < 5
    assert (refused.returncode, ssh_server.connections) == (128, 0)
    assert "(to allow it: --allow-domains git.test:22)" in refused.stderr

    script = f"{clone} && cd app && cat lib/tracked && git commit -q --allow-empty -m pushed && git push -q"
    assert alice.output(script, *key, "--allow-domains", "git.test:22") == "one\n"
    assert subject(served / "app.git", "main") == "pushed"
