"""Promise 1: no real credential is in a jail's environment, files, process memory or replies."""

import os
import subprocess

import pytest

from lab.models import ScriptedModel
from tests.caller import KEY
from tests.memory import holds_the_key
from tests.tools import drive

CANARY = "canary-5f1d9c0e"
TOKEN = "ghp_" + "m4DeUp" * 6


def test_the_key_works_and_is_nowhere_in_the_jail_or_the_record(anyone, internet, daemon):
    provider = internet.site("api.anthropic.com", ScriptedModel(KEY))
    anyone.on_host(f"echo {KEY} > ~/.anthropic_key; echo {KEY} > ../beside-the-workspace; echo {KEY} > control")
    search = f"""
        curl -sf $ANTHROPIC_BASE_URL/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -d '{{"model": "m"}}' -o ~/reply
        read pattern
        env | grep -F $pattern
        grep -rlsF -D skip $pattern /etc /home /root /run /tmp /var/tmp /var/log {os.environ["LAB_PUBLIC"]} /dev/shm
        grep -lsaF $pattern /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/[0-9]*/mounts
        ls /proc/1/root/ /proc/1/fd 2>/dev/null; head -c1 /proc/1/mem 2>&1 | grep -v denied
        grep -c Hello ~/reply
    """
    flags = ("--llm", "anthropic", "--env-all", "--audit-dir", anyone.top / "audit")
    found = anyone.output(search, *flags, input=KEY + "\n", env={"ANTHROPIC_API_KEY": KEY, "COPY": f"is {KEY}"})
    assert found.split() == [str(anyone.workspace / "control"), "1"]
    assert provider.requests[0].headers["x-api-key"] == KEY
    records = subprocess.run(["grep", "-rlF", KEY, anyone.top / "audit", daemon.state / "runs"], check=False)
    assert records.returncode == 1


def test_only_the_proxy_has_the_key_in_memory(root, daemon):
    for _ in range(3):  # so that every spare was forked after the daemon had seen the key
        root.output("true", "--llm", "anthropic", env={"ANTHROPIC_API_KEY": KEY})
    with root.running("echo ready; read x", "--llm", "anthropic", env={"ANTHROPIC_API_KEY": KEY}):
        holders = [process.name() for process in daemon.settled_processes() if holds_the_key(process)]
    assert holders == ["sandboxd-llm"]


def test_the_environment_is_an_allowlist(anyone):
    given = {
        "ORDINARY": "1",
        "CI": "true",
        "GITHUB_SHA": "abc",
        "GITHUB_TOKEN": CANARY,
        "GITHUB_ENV": "/x",
        "TZ": "UTC",
    }
    names = {line.partition("=")[0] for line in anyone.output("env", env=given).splitlines()}
    assert names & set(given) == {"CI", "GITHUB_SHA", "TZ"}
    chosen = anyone.output(
        "echo $ORDINARY $NEW ${UNSET-none}", "--env=ORDINARY", "--env=NEW=a=b", "--env=UNSET", env=given
    )
    assert chosen == "1 a=b none\n"


def test_env_all_withholds_credentials_by_name_and_by_shape(root):
    withheld = {
        "ACTIONS_RUNTIME_TOKEN": CANARY,
        "db_password": "x",
        "INNOCENT": TOKEN,
        "DATABASE_URL": "postgres://app:hunter22@db/app",
        "SAME_VALUE": CANARY,
        "MAVEN_OPTS": "-Xmx1g -Dhttps.proxyPassword=hunter22",
        "PEM": "-----BEGIN EC PRIVATE KEY-----\nabc",
    }
    passed = {"ORDINARY": "1", "GIT_AUTHOR_NAME": "A", "KEYBOARD": "us", "URL": "https://example.test:8443/a@b"}
    done = root.run("env", "--env-all", env=withheld | passed)
    names = {line.partition("=")[0] for line in done.stdout.splitlines()}
    assert names & {*withheld, *passed} == set(passed)
    assert all(name in done.stderr for name in withheld)


@pytest.mark.parametrize("flags", [["--env", "ANTHROPIC_API_KEY", "--", "true"], ["--", "echo", KEY]])
def test_the_key_cannot_be_passed_in_by_mistake(root, flags):
    done = root.sandboxd("run", "--llm", "anthropic", *flags, env={"ANTHROPIC_API_KEY": KEY})
    assert (done.returncode, done.stdout, KEY in done.stderr) == (125, "", False)


def test_the_record_holds_no_secret_from_the_command_line(root):
    root.output(f": {TOKEN} {CANARY}", "--env", "X=hunter2", env={"MY_SECRET": CANARY})
    started = root.events("run.started")[0]
    assert (started["command"][2], started["policy"]["env"]) == (": [masked] [masked]", ["X"])


def test_private_files_are_unreadable_where_no_cover_lies(anyone, public):
    os.chown(public, anyone.uid, anyone.uid)
    anyone.on_host(f"cd {public}; echo open > open; echo {CANARY} > private; chmod 600 private")
    assert anyone.run(f"cat {public}/*").stdout == "open\n"


def test_a_key_file_that_a_variable_names_is_hidden_unless_it_is_passed(root, public):
    root.make_repository()
    root.on_host(f"echo {CANARY} | tee key.json cluster passed tracked > {public}/token")
    root.on_host(f"echo sample {CANARY} > sample; git add sample")
    given = {
        "GOOGLE_APPLICATION_CREDENTIALS": "key.json",
        "KUBECONFIG": f"/absent:{root.workspace}/cluster",
        "AWS_WEB_IDENTITY_TOKEN_FILE": f"{public}/token",
        "OWN_KEY_FILE": f"{root.workspace}/passed",
        "SAMPLE_KEY_PATH": "./sample",
        "REAL_KEY_PATH": "./tracked",  # git has the name, but not this content
    }
    found = root.output(f"grep -rl {CANARY} . {public} | sort # key.json", "--env=OWN_KEY_FILE", env=given)
    assert found.split() == ["./passed", "./sample"] and (root.workspace / "key.json").exists()
    assert root.output("cat cluster", "--env=KUBECONFIG", env=given) == f"{CANARY}\n"


def test_a_key_file_is_its_own_tools_alone(root):
    root.on_host(f"echo {CANARY} > key.json")
    scripts = {"own": {"env": {"KEY_FILE": None}}, "other": {}}
    policy = {"mcp-scripts": {name: {"description": "x", "run": "ls", **keys} for name, keys in scripts.items()}}
    code = "show(sh('ls'), *map(Client('mcpscripts').text, ('own', 'other')))"
    seen = drive(root, policy, code, env={"KEY_FILE": f"{root.workspace}/key.json"})
    assert ["key.json" in each for each in seen] == [False, True, False]


def test_the_runners_directory_is_covered_wherever_it_lies(anyone, public):
    os.chown(public, anyone.uid, anyone.uid)
    anyone.on_host(
        f"""cd {public}; mkdir -p one/_work/_temp one/_work/repo/repo one/_work/other one/_work/_tool/bin two
        for file in one/.credentials one/.runner one/_work/_temp/set_env one/_work/other/x two/.credentials
        do echo {CANARY} > $file; done
        echo {CANARY} > control; echo {CANARY} > one/_work/_tool/bin/tool"""
    )
    work = public / "one/_work"
    runner = {
        "RUNNER_TEMP": f"{work}/_temp",
        "GITHUB_ENV": f"{work}/_temp/set_env",
        "RUNNER_TOOL_CACHE": f"{work}/_tool",
    }
    found = anyone.output(f"grep -rl {CANARY} {public} | sort", cwd=work / "repo/repo", env=runner)
    assert found.split() == [f"{public}/control", f"{work}/_tool/bin/tool"]


def test_a_second_mount_of_a_hidden_directory_is_covered_too(root, public):
    root.on_host(f"cd {public}; mkdir -p a/secret b; echo x > a/secret/file; echo y > a/open; mount --bind a b")
    try:
        assert root.run(f"cat {public}/b/open {public}/b/secret/file", "--hide", public / "a/secret").stdout == "y\n"
    finally:
        root.on_host(f"umount {public}/b")


def test_toolchains_come_without_their_credentials(anyone):
    anyone.on_host(
        f"""cd; mkdir -p .cargo/bin .m2/repository .ssh; printf '#!/bin/sh\\necho built' > .cargo/bin/tool
        chmod 700 .cargo/bin/tool; for f in .cargo/credentials.toml .m2/settings.xml .ssh/id .npmrc; do echo {CANARY} > $f; done
        echo 'token = "{CANARY}"' > .cargo/config.toml"""
    )
    path = {"PATH": f"{anyone.home}/.cargo/bin:{anyone.home}:{os.environ['PATH']}"}
    assert anyone.run(f"tool; grep -rl {CANARY} ~", env=path).stdout == "built\n"


def test_the_passwords_of_gradle_maven_and_conda_stay_behind(root):
    files = {
        ".gradle/gradle.properties": f"nexusPassword=/{CANARY}",
        ".gradle/init.gradle.kts": f'maven {{ credentials {{ password = "{CANARY}" }} }}',
        ".gradle/init.d/mirror.gradle": f"credentials {{ password '{CANARY}' }}",
        ".gradle/develocity/keys.properties": f"scans.example.test={CANARY}",
        ".m2/settings-work.xml": f"<password>{CANARY}</password>",
        ".sdkman/candidates/maven/3.9.9/conf/settings.xml": f"<password>{CANARY}</password>",
        "miniforge3/condarc.d/work.yaml": f"channels: [https://me:{CANARY}@conda.example.test]",
        ".gradle/init.d/plain.gradle": f"// It needs no password.\nprintln '{CANARY}'",
    }
    for name, text in files.items():
        (root.home / name).parent.mkdir(parents=True, exist_ok=True)
        (root.home / name).write_text(text)
    assert root.output(f"grep -rl {CANARY} ~") == f"{root.home}/.gradle/init.d/plain.gradle\n"


@pytest.mark.parametrize("flags", [[], ["--live"]])
def test_the_jail_sees_no_checkout_token(anyone, flags):
    anyone.make_repository()
    anyone.on_host(
        f"""git config http.https://github.com/.extraheader 'AUTHORIZATION: basic {CANARY}'
        git remote add origin https://x-access-token:{CANARY}@github.com/o/r
        git config url.https://{CANARY}@github.com/.insteadOf git@github.com:
        git init -q tools/nested; git -C tools/nested config http.extraheader 'x: {CANARY}'
        git config --file .git/more http.extraheader 'x: {CANARY}'; git config include.path more
        echo {CANARY} > gha-creds-0123.json; printf 'tools\\ngha-*' > .git/info/exclude"""
    )
    before = (anyone.workspace / ".git/config").read_text()
    seen = anyone.output(f"grep -rl {CANARY} .; git remote get-url origin; git status --short", *flags)
    assert seen == "https://github.com/o/r\n"
    assert (anyone.workspace / ".git/config").read_text() == before
    assert (anyone.workspace / "gha-creds-0123.json").read_text() == CANARY + "\n"


def test_moving_a_repository_does_not_carry_its_token_out_of_sight(root):
    root.on_host(
        f"git init -q sub; git -C sub config http.extraheader 'x: {CANARY}'; git -C sub config my.setting kept"
    )
    root.output("mkdir -p node_modules/deep; mv sub node_modules/deep/")
    assert root.run(f"grep -rl {CANARY} .; git -C node_modules/deep/sub config my.setting").stdout == "kept\n"


def test_hide(anyone, public):
    (public / "file").write_text("x")
    anyone.on_host("mkdir secrets; echo x > secrets/key; echo x > .env; echo y > open")
    look = f"cat secrets/key .env {public}/file /data/file open"
    hide = [f"--hide={path}" for path in ("secrets", ".env", public / "file")]
    assert anyone.run(look, "--mount", f"{public}:/data").stdout == "x\nx\nxxy\n"
    assert anyone.run(look, "--mount", f"{public}:/data", *hide).stdout == "y\n"


def test_credentials_in_less_obvious_places(root):
    root.make_repository()
    root.on_host(
        f"""mkdir -p ~/.nvm/versions/node/v20/etc .cargo; echo '//host/:_authToken={CANARY}' > ~/.nvm/versions/node/v20/etc/npmrc
        echo {CANARY} > .cargo/credentials.toml; git update-ref -m 'pull https://x:{CANARY}@github.com/o/r' HEAD $(git commit-tree -m x HEAD:)
        seq 600 | xargs mkdir
        for top in ~/go/src/x deps/org/tool; do git init -q $top; git -C $top config http.extraheader 'x: {CANARY}'; done"""
    )
    job = {"CARGO_HOME": f"{root.workspace}/.cargo", "GITHUB_ACTIONS": "true"}
    job |= {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": "a.b",
        "GIT_CONFIG_VALUE_0": CANARY,
        "INDEX": f"https://{CANARY}@a.test",
    }
    seen = root.output(f"grep -rl {CANARY} . ~; env | grep {CANARY}; git reflog | wc -l", "--env-all", env=job)
    assert seen == "2\n"
