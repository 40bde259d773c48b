"""Behind a real Squid that wants a password, on a machine that can resolve no outside name."""

import base64
import json
import os
import shutil
import socket
import subprocess

import pytest

from lab.models import ScriptedModel
from tests.caller import KEY, eventually

pytestmark = pytest.mark.heavy

PASSWORD = "p@ss/word"
ADDRESS = "10.99.0.2:3128"
PROXY = f"http://runner:p%40ss%2Fword@{ADDRESS}"
ALLOW = "--allow-domains=listed.test,listed.test:2222,gone.test"
CALL = """curl -sS $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "m"}'"""


@pytest.fixture
def sites(internet, public):
    """Only Squid knows their addresses."""
    sites = {
        "listed.test": internet.site("listed.test"),
        "api.anthropic.com": internet.site("api.anthropic.com", ScriptedModel(KEY)),
    }
    sites["listed.test"].listen(2222, lambda sock: sock.sendall(b"greeting"))
    sites["api.anthropic.com"].listen(8000, sites["api.anthropic.com"].speak_http)
    internet.zone.clear()
    secure = internet.site("proxy.test")
    shutil.copyfile(internet.authority.file.with_name("proxy.test.pem"), public / "proxy.pem")
    public.chmod(0o777)
    (public / "hosts").write_text("".join(f"{site.address} {name}\n" for name, site in sites.items()))
    (public / "check").write_text(
        f'#!/bin/sh\nwhile read user password; do [ "$password" = p%40ss%2Fword -o "$password" = {PASSWORD} ] && echo OK || echo ERR; done\n'
    )
    (public / "check").chmod(0o755)
    (public / "squid.conf").write_text(f"""
        http_port {ADDRESS}
        https_port {secure.address}:3129 tls-cert={public}/proxy.pem
        auth_param basic program {public}/check
        acl known proxy_auth REQUIRED
        acl CONNECT method CONNECT
        acl web port 80
        http_access deny CONNECT web
        http_access allow known
        hosts_file {public}/hosts
        cache deny all
        email_err_data on
        access_log none
        cache_log {public}/cache.log
        pid_filename none
        pinger_enable off
        shutdown_lifetime 0 seconds
    """)
    command = ["squid", "-N", "-n", f"lab{os.urandom(4).hex()}", "-f", public / "squid.conf"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as squid:
        eventually(lambda: socket.socket().connect_ex(("10.99.0.2", 3128)) == 0, seconds=30)
        internet.queries.clear()
        yield sites
        squid.terminate()


@pytest.mark.parametrize("given", ["flag", "variable"])
def test_all_traffic_goes_through_it_by_name(anyone, sites, internet, given):
    script = f"""
        for mode in '' '--noproxy *'; do set -f; curl -sS $mode https://listed.test http://listed.test/a http://listed.test/b; done
        python3 -c 'import socket; print(socket.create_connection(("listed.test", 2222)).recv(9).decode())'
        curl -sf https://unlisted.test; {CALL} | grep -c Hello; env | grep -c -e runner -e {ADDRESS}; true
    """
    flags, variables = ([f"--upstream-proxy={PROXY}"], {}) if given == "flag" else ([], {"HTTPS_PROXY": PROXY})
    seen = anyone.output(
        script, ALLOW, "--llm=anthropic", "--env-all", *flags, env={"ANTHROPIC_API_KEY": KEY} | variables
    )
    assert seen == "hello from listed.test\n" * 6 + "greeting\n1\n0\n"
    assert [name for name in internet.queries if not name.endswith(".arpa")] == []  # Squid looks its client up
    assert not any("Proxy-Authorization" in request.headers for site in sites.values() for request in site.requests)
    assert "word" not in json.dumps(anyone.events()[0]["policy"]["network"])


def test_its_password_does_not_come_back_in_an_error_page_or_a_trace(root, sites):
    script = "curl -si http://gone.test; curl -si -d x http://gone.test; curl -si -X TRACE -H 'Max-Forwards: 0' http://listed.test;"
    flags = (ALLOW, f"--upstream-proxy={PROXY}", "--llm=anthropic=http://gone.test:8000")
    seen = root.output(script + CALL, *flags, env={"ANTHROPIC_API_KEY": "made+up/key/0123=="})
    assert seen.count(f"the upstream proxy {ADDRESS} answered 50") == 3 and "0123" not in seen
    assert base64.b64encode(f"runner:{PASSWORD}".encode()).decode()[:16] not in seen


def test_a_wrong_password_is_named(root, sites):
    script = f"curl -s https://listed.test; curl -s http://listed.test; {CALL}"
    flags = (ALLOW, "--llm=anthropic", f"--upstream-proxy=http://runner:wrong@{ADDRESS}")
    assert (
        root.run(script, *flags, env={"ANTHROPIC_API_KEY": KEY}).stderr.count("407: check its user and password") == 3
    )


def test_no_proxy_hosts_are_dialled_directly_and_addresses_are_still_guarded(root, sites, internet):
    inside = internet.site("inside.test", private=True)
    flags = (f"--allow-domains=inside.test,{inside.address}", f"--upstream-proxy={PROXY}")
    root.run(f"curl -s https://inside.test http://{inside.address}", *flags, env={"NO_PROXY": "a.test, inside.test"})
    assert inside.connections == 0
    assert "hello" in root.output(
        "curl -s https://inside.test", *flags, "--allow-addresses=10.99.0.0/24", env={"NO_PROXY": "inside.test"}
    )
    assert "Via" not in inside.requests[0].headers


def test_the_operators_proxy_carries_the_operators_key_whatever_the_caller_says(alice, sites, internet, operate):
    callers = internet.site("callers.test")
    entry = {"key": KEY, "base-url": "http://api.anthropic.com:8000"}
    settings = {"defaults": {"network": {"upstream-proxy": PROXY}}, "providers": {"anthropic": entry}}
    operate(settings, alice)
    assert alice.output("curl -s https://listed.test", ALLOW) == "hello from listed.test\n"
    assert "Hello" in alice.output(CALL, "--llm=anthropic", "--upstream-proxy=http://callers.test")
    assert callers.connections == 0


def test_inspected_traffic_goes_through_it_too(root, sites, internet):
    flags = (
        f"--upstream-proxy={PROXY}",
        "--allow-urls=listed.test/a,http://listed.test/a",
        "--credential=T@listed.test",
    )
    script = "curl -sS https://listed.test/a http://listed.test/a https://listed.test/b"
    assert root.output(script, *flags, env={"T": KEY}).count("hello") == 2
    secure, plain = sites["listed.test"].requests
    assert (secure.headers["Authorization"], plain.headers["Authorization"]) == (f"Bearer {KEY}", None)
    assert "listed.test" not in internet.queries


@pytest.mark.parametrize("rules", [ALLOW, "--allow-urls=listed.test/*,http://listed.test/*"])
def test_it_may_be_reached_over_tls(root, sites, internet, rules):
    script = f"curl -sS https://listed.test http://listed.test; {CALL} | grep -c Hello"
    proxy = PROXY.replace("http:", "https:").replace(ADDRESS, "proxy.test:3129")
    flags, key = (rules, "--llm=anthropic"), {"ANTHROPIC_API_KEY": KEY}
    assert root.output(script, *flags, f"--upstream-proxy={proxy}", env=key) == "hello from listed.test\n" * 2 + "1\n"

    internet.zone["impostor.test"] = internet.zone["proxy.test"]
    done = root.run(script, *flags, f"--upstream-proxy={proxy.replace('proxy.test', 'impostor.test')}", env=key)
    assert done.stderr.count("cannot trust the certificate of the upstream proxy") == 3
    assert len(sites["listed.test"].requests) == 2
