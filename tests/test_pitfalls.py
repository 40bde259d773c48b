"""Situations that break other sandboxes, and that no other file's subject covers."""

import errno
import glob
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing

import pytest

from lab.internet import NameServer
from lab.models import ScriptedModel
from lab.places import DNS_ADDRESS, PRIVATE_PREFIX, SANDBOXD
from lab.system import add_account, own_etc
from tests.caller import KEY, eventually
from tests.company import forget_trust_variables
from tests.test_no_way_out import ALLOW, BOTH_MODES

HELLO = "hello from listed.test\n"
ASK_A_MODEL = """curl -sSf $ANTHROPIC_BASE_URL/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model": "m"}'"""
LLM = {"env": {"ANTHROPIC_API_KEY": KEY}}
EXPLANATION = "Install system packages in a step before sandboxd runs"


@pytest.fixture
def daemonless(root, tmp_path):
    """Root, whose every run starts a daemon in the surroundings of that moment."""
    del root.environment["SANDBOXD_SOCKET"]
    root.environment["SANDBOXD_STATE_DIR"] = str(tmp_path / "state")
    return root


def test_a_program_finds_itself_and_the_processors_in_proc(alice):
    script = "readlink /proc/self/exe; grep -c ^processor /proc/cpuinfo"
    assert alice.output(script) == alice.on_host(script)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("variable", ["CARGO_HOME", "UV_CACHE_DIR", "GOPATH"])
def test_a_cache_outside_the_home_takes_writes_and_the_host_keeps_none(alice, public, variable, exists):
    os.chown(public, alice.uid, alice.uid)
    before = alice.on_host(f"cd {public}; mkdir -p {'tools/cache' if exists else 'tools'}; find")
    script = f"mkdir -p ${variable}/pkg && echo cached > ${variable}/pkg/file && cat ${variable}/pkg/file"
    assert alice.output(script, env={variable: f"{public}/tools/cache"}) == "cached\n"
    assert alice.on_host(f"cd {public}; find") == before


def test_a_cache_yet_to_be_made_works_in_the_runners_directory_and_is_kept_in_the_workspace(alice, public):
    job = {"RUNNER_TEMP": str(public), "UV_CACHE_DIR": f"{public}/uv", "GOCACHE": f"{alice.workspace}/cache"}
    alice.output("mkdir -p $UV_CACHE_DIR $GOCACHE && touch $UV_CACHE_DIR/file $GOCACHE/file", env=job)
    assert (os.listdir(public), os.listdir(alice.workspace / "cache")) == ([], ["file"])


@pytest.mark.heavy
@pytest.mark.parametrize(("command", "status"), [("sudo -n true", 1), ("apt-get install -y made-up", 100)])
def test_sudo_and_apt_fail_with_an_explanation(anyone, command, status):
    refused = anyone.run(command)
    assert (refused.returncode, EXPLANATION in refused.stderr) == (status, True)
    harmless = anyone.run("apt-get --version")
    assert (harmless.returncode, harmless.stdout[:4], harmless.stderr) == (0, "apt ", "")


def test_dockers_socket_and_group_stay_outside(alice):
    alice.groups = [docker := 41100]
    with socket.create_server("/run/docker.sock", family=socket.AF_UNIX):
        try:
            os.chown("/run/docker.sock", 0, docker)
            script = "test -S /run/docker.sock && echo socket; id -G; echo $DOCKER_HOST"
            assert alice.on_host(script).split() == ["socket", str(alice.uid), str(docker)]
            seen = alice.output(script, "--env-all", env={"DOCKER_HOST": "unix:///run/docker.sock"}).split()
            assert len(seen) == 1 and int(seen[0]) >= 70_000
        finally:
            os.unlink("/run/docker.sock")


def test_changing_directory_grants_nothing(alice, public):
    os.chown(public, alice.uid, alice.uid)
    assert "Read-only" in alice.run(f"cd {public} && touch file").stderr
    assert "Read-only" in alice.run(f"touch {public}/file", "--workspace", alice.workspace, cwd=public).stderr
    assert os.listdir(public) == []
    alice.output(f"cd {public} && touch file", "--mount", f"{public}:rw")
    assert os.listdir(public) == ["file"]


def test_the_runners_command_files_cannot_be_written(anyone, public):
    os.chown(public, anyone.uid, anyone.uid)
    anyone.on_host(f"touch {public}/set_env {public}/other")
    script = f"echo BASH_ENV=x >> {public}/set_env; echo x >> {public}/other"
    anyone.output(script, "--mount", f"{public}:rw", env={"GITHUB_ENV": f"{public}/set_env"})
    assert ((public / "set_env").read_text(), (public / "other").read_text()) == ("", "x\n")


def test_the_terminals_kind_and_colour_settings_are_passed(alice):
    settings = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "FORCE_COLOR": "1"}
    assert alice.output("echo $TERM $COLORTERM $FORCE_COLOR", env=settings).split() == [*settings.values()]


def test_the_first_cause_leads_and_the_status_is_kept(alice):
    done = alice.run("mkfifo pipe; curl -s http://unlisted.test; sleep 60", "--timeout", "0.5s")
    first, *rest = done.stderr.splitlines()
    assert (done.returncode, "--timeout" in first, "withheld pipe" in "".join(rest)) == (124, True, True)
    done = alice.run("mkfifo pipe; exit 3")
    assert (done.returncode, "withheld pipe" in done.stderr) == (3, True)


def test_nothing_waits_on_a_timer_to_start_or_stop(alice):
    def seconds():
        started = time.monotonic()
        alice.output("trap '' TERM; sleep 60 &", *ALLOW, "--llm=anthropic", **LLM)
        return time.monotonic() - started

    assert min(seconds() for _ in range(5)) < 1


def test_the_hosts_mounts_network_and_socket_modes_are_the_same_after_a_run(root, internet):
    internet.site("listed.test")
    state = "cat /proc/self/mounts /etc/resolv.conf; ip -o address; ip route show table all; stat -c %a:%u /run/service"
    with socket.create_server("/run/service", family=socket.AF_UNIX):
        before = root.on_host(state)
        assert root.output("curl -s https://listed.test", *ALLOW) == HELLO
        assert root.on_host(state) == before
    os.unlink("/run/service")


@pytest.fixture
def company_dns(internet):
    """It alone knows listed.test."""
    with closing(NameServer(f"{PRIVATE_PREFIX}2")) as server:
        internet.site("listed.test")
        server.zone["listed.test"] = internet.zone.pop("listed.test")
        yield server


def test_names_are_resolved_as_the_host_resolves_them(alice, internet, company_dns, etc):
    fetch = "curl -fsS https://listed.test"
    assert "cannot resolve listed.test" in alice.run(fetch, *ALLOW).stderr
    (etc / "resolv.conf").write_text(f"nameserver {company_dns.address}\n")
    internet.queries.clear()
    assert (alice.output(fetch, *ALLOW), internet.queries) == (HELLO, [])
    (etc / "hosts").write_text(f"{company_dns.zone.pop('listed.test')[0]} listed.test\n")
    assert alice.output(fetch, *ALLOW) == HELLO


def test_dns_servers_replace_the_hosts_resolver(alice, internet, company_dns):
    internet.site("api.anthropic.com", ScriptedModel(KEY))
    company_dns.zone["api.anthropic.com"] = internet.zone.pop("api.anthropic.com")
    script = f"curl -sS https://listed.test; curl -s https://unlisted.test; {ASK_A_MODEL}"
    said = alice.output(script, *ALLOW, "--llm=anthropic", "--dns-servers", company_dns.address, **LLM)
    assert (said.startswith(HELLO), internet.queries) == (True, [])
    assert set(company_dns.queries) == {"listed.test", "api.anthropic.com"}


EITHER_RESOLVER = pytest.mark.parametrize("resolver", [[], ["--dns-servers", DNS_ADDRESS]], ids=["hosts", "named"])


@EITHER_RESOLVER
def test_an_alias_works_without_a_rule_for_its_target_and_is_still_guarded(alice, internet, resolver):
    site, inside = internet.site("listed.test"), internet.site("inside.test", private=True)
    internet.zone["edge.cdn.test"] = internet.zone.pop("listed.test")
    internet.aliases |= {"listed.test": "cdn.test", "cdn.test": "edge.cdn.test", "in.listed.test": "inside.test"}
    done = alice.run("curl -sf https://listed.test http://edge.cdn.test http://in.listed.test", *ALLOW, *resolver)
    assert (done.stdout, site.connections, inside.connections) == (HELLO, 1, 0)
    assert f"--allow-addresses {inside.address}" in done.stderr


@BOTH_MODES
@EITHER_RESOLVER
def test_a_host_with_only_ipv6_is_reached(alice, internet, curl, resolver):
    site = internet.ipv6_site("listed.test")
    assert alice.output(f"{curl} https://listed.test http://listed.test", *ALLOW, *resolver) == HELLO * 2
    assert {event["address"] for event in alice.events("network.closed")} == {site.address}


def test_a_provider_with_only_ipv6_is_reached(alice, internet):
    internet.ipv6_site("api.anthropic.com", ScriptedModel(KEY))
    assert "Hello" in alice.output(ASK_A_MODEL, "--llm=anthropic", **LLM)


def test_a_kernel_without_ipv6_runs_jails_and_dials_ipv4(daemonless, internet):
    for site in (internet.site("listed.test"), internet.site("api.anthropic.com", ScriptedModel(KEY))):
        internet.zone[site.name].insert(0, "2001:db8::dead")
    # What ipv6.disable=1 does, for this command and all that it starts.
    without_ipv6 = f"""
import os, sys, pyseccomp as s
calls = s.SyscallFilter(s.ALLOW)
calls.set_attr(s.Attr.CTL_NNP, 0)
calls.add_rule(s.ERRNO({errno.EAFNOSUPPORT}), "socket", s.Arg(0, s.EQ, {socket.AF_INET6:d}))
calls.load()
os.execv(sys.argv[1], sys.argv[1:])
"""
    script = f"""! python3 -c 'import socket; socket.socket(socket.AF_INET6)' 2>/dev/null &&
        curl -sS https://listed.test http://localhost:47020 && {ASK_A_MODEL}"""
    flags = (*ALLOW, "--llm=anthropic", "--allow-host-ports=47020")
    service = internet.site("service.test")
    service.address = "127.0.0.1"
    service.listen(47020, service.speak_http)
    command = [sys.executable, "-c", without_ipv6, SANDBOXD, "run", *flags, "--", "sh", "-c", script]
    environment = daemonless.environment | LLM["env"]
    done = subprocess.run(command, env=environment, cwd=daemonless.workspace, capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith(f"{HELLO}hello from service.test\n")) == (0, True), done.stderr


@pytest.mark.parametrize("store", ["/etc/ssl/certs", "/etc/pki/tls/certs"])
def test_a_root_that_is_only_in_the_systems_store_is_trusted_by_jail_and_daemon(daemonless, internet, store):
    internet.site("listed.test")
    provider = internet.site("api.anthropic.com", ScriptedModel(KEY))
    forget_trust_variables(daemonless, internet)
    python = """python3 -c 'import urllib.request as r; print(r.urlopen("https://listed.test").status)'"""
    script = f"curl -sS https://listed.test; {python}; {ASK_A_MODEL}"
    untrusted = daemonless.run(script, *ALLOW, "--llm=anthropic", **LLM)
    assert (untrusted.stdout, provider.requests) == ("", [])
    with own_etc(internet.authority.file, store):
        assert daemonless.output(script, *ALLOW, "--llm=anthropic", **LLM).startswith(f"{HELLO}200\n")


def test_the_keys_beside_red_hats_roots_are_hidden(alice, etc):
    for directory in ("tls/certs", "tls/private", "entitlement"):
        (etc / "pki" / directory).mkdir(parents=True)
        (etc / "pki" / directory / "made-up.pem").touch()
    assert alice.output("find /etc/pki -type f") == "/etc/pki/tls/certs/made-up.pem\n"


@pytest.fixture
def postgres(bob, internet, etc):
    """A real server on the host's loopback, and on the lab's private network as db.test."""
    add_account("bob", bob.uid, bob.home)  # it will not run as root, or as a uid with no name
    programs = max(glob.glob("/usr/lib/postgresql/*/bin"))
    address = internet.site("db.test", private=True).address
    bob.on_host(f"{programs}/initdb --no-sync -U app -A trust data; echo 'host all all all trust' > data/pg_hba.conf")
    command = bob.as_self(f"{programs}/postgres", "-D", "data", "-p", "5432", "-h", f"127.0.0.1,{address}", "-k", "")
    with subprocess.Popen(command, cwd=bob.workspace, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: subprocess.run([f"{programs}/pg_isready", "-qh", "127.0.0.1"]).returncode == 0)
            yield address
        finally:
            server.terminate()
    shutil.rmtree(bob.workspace)


@pytest.mark.heavy
def test_psql_reaches_postgresql_only_on_a_declared_port(alice, postgres):
    query = "psql -U app -d postgres -At -c 'copy (select generate_series(1, 200000)) to stdout' -h {} | tail -1"
    refused = alice.run(query.format("localhost"), "--allow-host-ports=5433")
    assert (refused.stdout, "Connection refused" in refused.stderr) == ("", True)
    assert alice.output(query.format("localhost"), "--allow-host-ports=5432") == "200000\n"

    refused = alice.run(query.format("db.test"), "--allow-domains=db.test:5432")
    assert (refused.stdout, f"--allow-addresses {postgres}" in refused.stderr) == ("", True)
    flags = ("--allow-domains=db.test:5432", "--allow-addresses", postgres)
    assert alice.output(query.format("db.test"), *flags) == "200000\n"
