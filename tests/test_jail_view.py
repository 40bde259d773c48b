"""A jail looks enough like the host for tools to work."""

import os
import subprocess

from lab.places import SANDBOXD


def test_the_user_has_the_callers_name_and_an_empty_home(anyone):
    anyone.on_host("touch ~/private")
    name = "root" if anyone.uid == 0 else f"user{anyone.uid}"
    script = "id -un; echo $USER $HOME; getent passwd $USER | cut -d: -f6; ls ~; touch ~/x; stat -c %U . ~/x"
    assert anyone.output(script).split() == [name, name, str(anyone.home), str(anyone.home), name, name]


def test_the_directory_and_umask_are_the_callers(root):
    (root.workspace / "sub").mkdir()
    assert root.output("pwd; umask", "--workspace", "..", cwd=root.workspace / "sub", umask=0o027).split() == [
        str(root.workspace / "sub"),
        "0027",
    ]


def test_a_path_entry_shows_itself_and_not_its_parent(anyone):
    anyone.on_host(
        "mkdir -p ~/app/bin; echo 'echo works' > ~/app/bin/tool; chmod +x ~/app/bin/tool; touch ~/app/secret"
    )
    path = {"PATH": f"{anyone.home}/app/bin:.:/tmp:{os.environ['PATH']}"}
    assert anyone.output("tool; ls ~/app; echo $PATH; touch /tmp/x", env=path) == f"works\nbin\n{path['PATH']}\n"


def test_a_workspace_below_a_private_directory_is_reached(anyone, public):
    os.chown(public, anyone.uid, anyone.uid)
    anyone.on_host(f"cd {public}; mkdir -p 'a:b,c d'/work; touch sibling; chmod 700 .")
    assert anyone.output(f"touch file; ls {public}", cwd=public / "a:b,c d/work") == "a:b,c d\n"
    assert (public / "a:b,c d/work/file").exists()


def test_a_mount_may_be_a_private_file_or_go_to_a_new_place(anyone):
    anyone.on_host("echo content > ~/file; chmod 600 ~/file")
    done = anyone.run("cat /new/place ~/file; echo x > /new/place", "--mount", "~/file:/new/place", "--mount", "~/file")
    assert (done.stdout, "Read-only" in done.stderr) == ("content\ncontent\n", True)


def test_a_mount_that_cannot_be_shown_is_covered_and_recorded(root, public):
    root.on_host(
        f"""cd {public}; mkdir a b empty base; touch base/file b/beneath
        mount -t overlay -o lowerdir=base:empty one a; mount -t overlay -o lowerdir=a:empty two b"""
    )
    try:
        assert root.output(f"ls {public}/a; ls {public}/b") == "file\n"
        assert [event["path"] for event in root.events("jail.omitted")] == [f"{public}/b"]
    finally:
        root.on_host(f"umount {public}/b {public}/a")


def test_local_servers_semaphores_and_lookups_work(root):
    code = """
import http.server, multiprocessing, socket, threading, urllib.request
multiprocessing.Semaphore()
server = http.server.HTTPServer(("", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(urllib.request.urlopen(f"http://localhost:{server.server_port}").status)
print(socket.getaddrinfo("listed.test", 80, flags=socket.AI_ADDRCONFIG)[0][4][0], socket.gethostbyname(socket.gethostname()))
"""
    assert root.python(code, "--allow-domains", "listed.test").split() == ["200", "198.19.0.1", "127.0.0.1"]


def test_a_dry_run_prints_the_plan_and_does_nothing(anyone):
    done = anyone.run("touch file", "--dry-run", "--allow-domains", "a.test", "--audit-dir", "audit")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [str(anyone.workspace), "overlay,", "copy-on-write", "the", "workspace"] in rows
    assert ["/run", "empty", "tmpfs", "runtime", "state"] in rows
    assert ["allowed:", "a.test"] in rows
    assert os.listdir(anyone.workspace) == []


def test_a_caller_whose_workspace_the_daemon_cannot_see_is_told(root):
    script = f"mount -t tmpfs own .; cd $PWD; {SANDBOXD} run -- true 2>&1; true"
    assert "one mount namespace" in root.on_host(f"unshare --mount sh -c '{script}'")
    assert root.on_host(f"unshare --mount {SANDBOXD} run -- echo same") == "same\n"


def test_a_home_behind_a_link_keeps_its_spelling(alice):
    alice.on_host("ln -s home ../link; mkdir -p ~/bin; echo 'echo works' > ~/bin/tool; chmod +x ~/bin/tool")
    linked = {"HOME": f"{alice.top}/link", "PATH": f"{alice.top}/link/bin:{os.environ['PATH']}"}
    assert alice.output("tool", env=linked) == "works\n"


def test_hiding_what_the_jail_has_of_its_own_is_refused(root):
    assert root.run("true", "--hide=/etc/hostname").returncode == 0
    for path in ("/proc/cpuinfo", "/proc", "/sys/kernel"):
        refused = root.run("true", f"--hide={path}")
        assert refused.returncode == 125 and f"--hide {path} cannot be enforced" in refused.stderr


def test_likely_mistakes_are_pointed_out(root):
    root.make_repository()
    root.on_host("mkdir sub; touch untracked")
    said = root.run("true", "--hide=tracked", "--hide=untracked", "--hide=mistyped").stderr
    assert "tracked is tracked" in said and "mistyped matches nothing" in said and "untracked" not in said
    assert root.run("true", "--hide=*.env").returncode == 125
    assert f"--workspace {root.workspace}" in root.run("true", cwd=root.workspace / "sub").stderr


def test_a_command_that_leads_into_a_hidden_place_says_where(root):
    root.on_host("cp /bin/true ~/real; ln -s ~/real tool")
    assert f"it leads to {root.home}/real" in root.sandboxd("run", "./tool").stderr


def test_under_sudo_the_record_is_the_users_and_the_runner_is_still_noticed(root, alice):
    sudo = {"SUDO_UID": str(alice.uid), "SUDO_GID": str(alice.uid)}
    step = f"{SANDBOXD} run --audit-dir out/audit -- echo ::error::x; true"
    done = subprocess.run(
        ["/runner/bin/Runner.Worker", "-c", step],
        executable="/bin/sh",
        cwd=alice.workspace,
        env=root.environment | sudo,
        capture_output=True,
    )
    assert done.stdout == b": :error::x\n"
    alice.on_host("rm -r out")
