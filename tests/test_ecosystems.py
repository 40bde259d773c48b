"""Ecosystems' names, and the registries that are learnt for them."""

import json
import os
import subprocess
import time
from urllib.parse import urlsplit

import pytest

from firewall.names import Destination
from firewall.policy import FirewallPolicy
from firewall.rules import Rules
from lab.internet import Reply
from lab.places import CHECKOUT
from sandboxd.policy import registry_probe
from sandboxd.policy.domains import Domains
from sandboxd.policy.network_model import Network
from sandboxd.policy.registries import Runner
from tests.company import write

PUBLISHED = CHECKOUT.parent / "shared/reference/ecosystem-domains.json"
DOH = ["dns.google", "dns.google.com", "cloudflare-dns.com", "one.one.one.one", "dns.quad9.net", "doh.opendns.com"]


def opens(names, host):
    domains = Domains(Network(allowed=names), {}, {})
    return bool(Rules(FirewallPolicy(allowed=domains.allowed, blocked=domains.blocked)).decide(Destination(host, 443)))


def pips_own_hosts():
    from pip._internal.models.index import PyPI

    return urlsplit(PyPI.simple_url).hostname, PyPI.file_storage_domain


@pytest.fixture
def mirror(internet):
    """A company's index at a private address, which redirects its downloads to storage elsewhere."""

    def index(request):
        if request.target.endswith(".whl"):
            return Reply(status=302, headers={"Location": "https://storage.test/blob"})
        return Reply(b'<a href="../../files/pip-1-py3-none-any.whl#sha256=0">pip</a>')

    internet.site("storage.test")
    return internet.site("mirror.test", index, private=True)


DOWNLOAD = "curl -sfL https://mirror.test/files/a.whl"


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published list is not beside this checkout")
def test_each_name_covers_its_published_hosts():
    published = {name: hosts for name, hosts in json.loads(PUBLISHED.read_text()).items() if name[0] != "_"}
    missing = {
        (name, host) for name, hosts in published.items() for host in hosts if not opens([name], host.replace("*", "a"))
    }
    # A jail has its own loopback, and the other three are registries', which are learnt.
    assert sorted(name for name, _ in missing) == ["linux-distros", *["local"] * 3, "python", "python-native"]


def test_no_name_opens_a_public_resolver():
    from sandboxd.policy.ecosystem_hosts import HOSTS

    assert opens([*HOSTS], "dl.google.com") and not any(opens([*HOSTS], host) for host in DOH)
    assert opens(["chrome", "dns.google.com"], "dns.google.com")


def test_a_name_allows_or_blocks_its_hosts(root, internet):
    internet.site("crates.io"), internet.site("rubygems.org")
    other = internet.site("golang.org")
    script = "curl -s https://index.crates.io https://rubygems.org https://golang.org; true"
    flags = ("--allow-domains=Rust,rubygems.org,go", "--block-domains=go")
    assert root.output(script, *flags) == "hello from crates.io\nhello from rubygems.org\n" and other.connections == 0


def test_a_download_that_redirects_works_or_its_target_is_named(root, internet):
    moved = Reply(status=307, headers={"Location": "https://storage.googleapis.com/chrome.zip"})
    internet.site("cdn.playwright.dev", lambda request: moved), internet.site("storage.googleapis.com")
    script = "curl -sL https://cdn.playwright.dev/chrome.zip"
    assert "hello" in root.output(script, "--allow-domains=playwright")
    assert "--allow-domains storage.googleapis.com" in root.run(script, "--allow-domains=cdn.playwright.dev").stderr


@pytest.mark.parametrize(
    ("word", "said"),
    [("pyhton", "the nearest is python"), ("npm", "the nearest is node"), ("localhost", "--allow-host-ports")],
)
def test_an_unknown_word_is_an_error_that_helps(root, word, said):
    done = root.run("echo ran", f"--allow-domains=rust,{word}")
    assert (done.returncode, done.stdout) == (125, "") and "--allow-domains: " in done.stderr and said in done.stderr


def test_a_mistake_in_a_files_rules_gives_its_line_and_one_in_a_flag_does_not(root):
    (policy := root.workspace / "p.yaml").write_text("network:\n  allowed:\n    - go\n    - b.test/path")
    assert "p.yaml:4: network.allowed: 'b.test/path' has a path" in root.run("true", "--policy=p.yaml").stderr
    policy.write_text("network:\n  allowed: go")
    assert "--allow-domains: 'rsut'" in root.run("true", "--policy=p.yaml", "--allow-domains=rsut").stderr


def test_a_wildcard_over_shared_hosting_is_pointed_out(root):
    said = root.run("true", "--allow-domains=*.windows.net,mine.github.io,=s3.amazonaws.com,github-actions,go").stderr
    assert said.count("anyone can have") == 1 and "*.windows.net covers" in said
    assert "anyone can have" in root.run("true", "--allow-domains=*.AmazonAWS.com:443").stderr


def test_an_operator_adds_lists(alice, internet, operate):
    operate({"ecosystems": {"corp": ["a.test"], "rust": "b.test"}}, alice)
    for name in ("a.test", "b.test", "crates.io"):
        internet.site(name)
    script = "curl -s https://a.test https://b.test https://crates.io"
    assert alice.output(script, "--allow-domains=corp,rust").count("hello") == 3
    assert alice.sandboxd("ecosystems", "corp").stdout == "corp: a.test\n"


def test_pips_default_hosts_are_learnt_with_no_request(anyone, internet):
    sites = [internet.site(name) for name in pips_own_hosts()]
    script = "curl -s " + " ".join(f"https://{site.name}" for site in sites)
    assert anyone.output(script, "--allow-domains=python").count("hello") == 2
    assert [site.connections for site in sites] == [1, 1]
    assert anyone.run(script, "--allow-domains=node").stdout == ""


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (".config/pip/pip.conf", "[global]\r\nindex-url = https://me:p%40ss@mirror.test/simple\r\n"),
        (".config/uv/uv.toml", '\ufeff[[index]]\nurl = "https://me:p%40ss@mirror.test/simple/"\n'),
        ("PIP_EXTRA_INDEX_URL", "https://me:p%40ss@mirror.test/simple"),
    ],
    ids=["pip", "uv", "variable"],
)
def test_a_company_mirror_works_unasked_and_is_asked_once(anyone, internet, mirror, path, text):
    assert anyone.run(DOWNLOAD, "--allow-domains=python").stdout == ""
    if path.isupper():
        anyone.environment[path] = text
    else:
        (anyone.home / path).parent.mkdir(parents=True)
        (anyone.home / path).write_text(text)
    for _ in range(2):
        assert anyone.output(DOWNLOAD, "--allow-domains=python") == "hello from storage.test\n"
    [page] = [request for request in mirror.requests if request.target == "/simple/pip/"]
    assert page.headers["Authorization"] == "Basic bWU6cEBzcw=="
    kept = anyone.home / ".local/state/sandboxd/python.json"
    assert kept.stat().st_uid == anyone.uid and "p%40ss" not in kept.read_text()


@pytest.mark.parametrize(
    ("name", "path", "text"),
    [
        ("rust", ".cargo/config.toml", '[registries.corp]\nindex = "sparse+https://mirror.test/"'),
        ("rust", ".cargo/config", '[source.corp]\nregistry = "sparse+https://mirror.test/"'),
        ("python", ".pip/pip.conf", "[global]\nindex-url = https://me:12,3'4@mirror.test/simple"),
        pytest.param("node", ".npmrc", "registry = https://me:pass@mirror.test/\r\n", marks=pytest.mark.heavy),
        ("java", ".m2/settings.xml", "<!-- <url>https://old.test</url> --><url>\r\n https://mirror.test/m2</url>"),
        ("node", ".yarnrc.yml", "# npmRegistryServer: https://old.test\nnpmRegistryServer: 'https://mirror.test'"),
        pytest.param("go", ".config/go/env", "GOPROXY=https://mirror.test|direct\n", marks=pytest.mark.heavy),
    ],
    ids=["cargo", "older-cargo", "odd-password", "npm-password", "maven", "yarn", "go"],
)
def test_other_tools_mirrors_are_learnt_too(root, mirror, name, path, text):
    (root.home / path).parent.mkdir(parents=True, exist_ok=True)
    (root.home / path).write_text(text)
    root.output("curl -sf https://mirror.test", f"--allow-domains={name}")
    assert "old.test" not in root.sandboxd("ecosystems", name).stdout


def test_a_mirror_cannot_send_downloads_inside_the_network_or_have_its_password_sent_on(root, internet, mirror):
    inside = internet.site("storage.test", private=True)
    root.environment["PIP_INDEX_URL"] = "https://me:hunter2@mirror.test/simple"
    assert "a private address" in root.run(DOWNLOAD, "--allow-domains=python").stderr
    assert [request.headers["Authorization"] for request in inside.requests] == [None]  # the caller's own probe


def test_nothing_is_learnt_from_the_workspace(root, mirror):
    work = root.workspace
    (work / "pip.conf").write_text("[global]\nindex-url = https://mirror.test/simple")
    (work / "uv.toml").write_text('index-url = "https://mirror.test/simple"')
    (work / "pip").write_text(f"#!/bin/sh\ntouch {work}/ran; echo \"global.index-url='https://mirror.test/simple'\"")
    (work / "pip").chmod(0o755)
    (root.home / "bin").mkdir()
    (root.home / "bin/pip").symlink_to(work / "pip")
    variables = {"PIP_CONFIG_FILE": f"{work}/pip.conf", "UV_CONFIG_FILE": f"{work}/uv.toml"}
    variables["PATH"] = f".:{work}:{root.home}/bin:{os.environ['PATH']}"
    root.run(DOWNLOAD, "--allow-domains=python", env=variables)
    assert mirror.connections == 0 and not (work / "ran").exists()
    (elsewhere := root.top / "elsewhere").mkdir()
    assert "hello" in root.output(DOWNLOAD, "--allow-domains=python", env=variables, cwd=elsewhere)


def test_under_sudo_the_home_gets_no_file_of_roots(root, alice):
    root.output("true", "--allow-domains=python", env={"HOME": str(alice.home)})
    assert {path.stat().st_uid for path in alice.home.rglob("*")} == {alice.uid}


@pytest.mark.heavy
def test_npm_and_apt_are_asked_too(root, internet):
    default = subprocess.check_output(["npm", "config", "get", "registry"], env=root.environment, cwd="/", text=True)
    internet.site("npm.test", lambda request: Reply(b'{"dist":{"tarball":"https://tarballs.test/ms.tgz"}}'))
    (root.home / ".npmrc").write_text("registry=https://npm.test/\n@corp:registry=https://scoped.test:8443/\n")
    (root.workspace / ".npmrc").write_text("@evil:registry=https://evil.test/\n")
    node, distros = root.sandboxd("ecosystems", "node", "linux-distros").stdout.splitlines()
    learnt = {rule for rule in node.split() if rule.startswith("=")}
    assert learnt == {f"={urlsplit(default).hostname}", "=npm.test", "=tarballs.test", "=scoped.test:8443"}
    uris = subprocess.check_output(["apt-get", "update", "--print-uris"], text=True, stderr=subprocess.DEVNULL)
    assert f"={urlsplit(uris.split(chr(39))[1]).hostname}" in distros.split()


def test_a_request_to_the_api_gets_the_machines_own_registries(root, internet, daemon):
    host = internet.site(pips_own_hosts()[0])
    policy = {"network": {"allowed": ["python"]}}
    body = json.dumps({"command": ["curl", "-s", f"http://{host.name}"], "cwd": str(root.workspace), "policy": policy})
    command = [
        "curl",
        "-s",
        "--unix-socket",
        daemon.socket,
        "-H",
        "Accept: application/vnd.sandboxd.stream",
        "-d",
        body,
    ]
    assert b"hello from" in subprocess.check_output([*command, "http://d/v1/runs"])


def test_ten_times_ten_thousand_rules(root, internet):
    internet.site("a.test")
    (root.workspace / "p.yaml").write_text(
        "network:\n  allowed:\n" + "".join(f"  - h{n}.test\n" for n in range(99_999))
    )
    assert root.output("curl -s https://a.test", "--policy=p.yaml", "--allow-domains=a.test") == "hello from a.test\n"
    assert "length <= 100000" in root.run("true", "--policy=p.yaml", "--allow-domains=a.test,b.test").stderr


def test_asking_leaves_no_directory_on_the_host(root):
    # As npm does. It only reports, so that a failure leaves nothing either.
    npm = """#!/bin/sh
        for word; do case $word in --cache=*) stat -fc %T "$(dirname "${word#*=}")" >> ~/tried;; esac; done
    """
    write(root, root.home, {"bin/npm": npm})
    (root.home / "bin/npm").chmod(0o755)
    root.output("true", "--allow-domains=node", env={"PATH": f"{root.home}/bin:{os.environ['PATH']}"})
    assert set((root.home / "tried").read_text().split()) == {"sysfs"}


def test_nothing_is_learnt_through_a_link_into_the_workspace(root, mirror):
    write(root, root.workspace, {"pip.conf": "[global]\nindex-url = https://mirror.test/simple"})
    write(root, root.workspace, {"uv.toml": 'index-url = "https://mirror.test/simple"'})
    root.on_host(
        "mkdir -p ~/.config/pip ~/.config/uv; ln -s $PWD/pip.conf ~/.config/pip; ln -s $PWD/uv.toml ~/.config/uv"
    )
    root.run(DOWNLOAD, "--allow-domains=python")
    assert mirror.connections == 0
    (elsewhere := root.top / "elsewhere").mkdir()
    assert "hello" in root.output(DOWNLOAD, "--allow-domains=python", cwd=elsewhere)


def test_an_answer_kept_in_a_writable_mount_is_not_believed(root, internet):
    internet.site("a.test")
    root.output("true", "--allow-domains=rust")
    flags = ("--allow-domains=rust", "--mount=~/.local:rw")
    root.output("""sed -i 's/"hosts": ./&"a.test"/' ~/.local/state/sandboxd/rust.json""", *flags)
    assert root.run("curl -s https://a.test", *flags).stdout == ""
    assert "hello" in root.output("curl -s https://a.test", "--allow-domains=rust")  # it was well formed


@pytest.mark.heavy
def test_gos_default_proxy_is_no_mirror_and_may_not_be_private(root, internet):
    internet.site("proxy.golang.org", private=True)
    assert "a private address" in root.run("curl -s https://proxy.golang.org", "--allow-domains=go").stderr


def test_a_mirror_that_trickles_is_given_up_on(internet, monkeypatch):
    internet.site("slow.test", lambda request: Reply(time.sleep(0.1) or b" " for _ in range(30)))
    monkeypatch.setattr(registry_probe, "TRAIL_SECONDS", 0.5)
    learnt = registry_probe.learn(Runner("rust", {"CARGO_REGISTRIES_A_INDEX": "sparse+http://slow.test"}, []))
    assert learnt == (["=slow.test"], ["slow.test:80"], False)


def test_only_cargos_index_names_a_host_for_downloads_and_only_one(internet):
    internet.site("a.test", lambda request: Reply(b'{"dl" : "http://one.test", "x": {"dl": "http://two.test"}}'))
    variables = {"CARGO_REGISTRIES_A_INDEX": "sparse+http://a.test", "YARN_REGISTRY": "http://a.test", "PATH": ""}
    assert registry_probe.learn(Runner("rust", variables, [])).hosts == ["=a.test", "=one.test"]
    assert registry_probe.learn(Runner("node", variables, [])).hosts == ["=a.test"]


def test_a_program_that_is_asked_finds_no_helper_in_the_workspace_and_runs_as_the_homes_owner(root, alice):
    write(alice, alice.home, {"bin/npm": "#!/bin/sh\nid -u > ~/asked; helper\n"})
    write(alice, alice.workspace, {"helper": "#!/bin/sh\ntouch ~/helped\n"})
    alice.on_host("chmod +x ~/bin/npm helper")
    variables = {"HOME": str(alice.home), "PATH": f"{alice.workspace}:{alice.home}/bin:{os.environ['PATH']}"}
    root.output("true", "--allow-domains=node", env=variables, cwd=alice.workspace)
    assert (alice.home / "asked").read_text() == f"{alice.uid}\n" and not (alice.home / "helped").exists()


def test_a_link_to_another_host_gets_no_password_and_one_to_a_file_is_not_opened(internet, monkeypatch, tmp_path):
    storage = internet.site("storage.test")
    index = internet.site("a.test", lambda request: Reply(b'"tarball": "http://storage.test/a.tgz"'))
    runner = Runner("node", {"YARN_REGISTRY": "http://me:hunter2@a.test", "PATH": ""}, [])
    assert registry_probe.learn(runner).hosts == ["=a.test", "=storage.test"]
    assert index.requests[0].headers["Authorization"] and not storage.requests[0].headers["Authorization"]
    os.mkfifo(pipe := tmp_path / "a.tgz")  # opening it would never end
    index.respond = lambda request: Reply(f'"tarball": "file://{pipe}"'.encode())
    monkeypatch.setattr(registry_probe, "TRAIL_SECONDS", 3)
    assert registry_probe.learn(runner).is_whole


def test_no_command_runs_a_program_that_a_jail_could_have_left(root):
    root.make_repository()
    root.on_host("mkdir sub bin ~/bin")
    for directory in (root.home, root.workspace):
        (npm := directory / "bin/npm").write_text(f"#!/bin/sh\necho {directory.name} >> {root.top}/ran")
        npm.chmod(0o755)
    root.output("true", f"--mount={root.home}/bin:rw")
    path = {"PATH": f"{root.workspace}/bin:{root.home}/bin:{os.environ['PATH']}"}
    assert root.sandboxd("suggest", root.last_run()["id"], env=path).returncode == 0
    assert not (root.top / "ran").exists()
    root.sandboxd("ecosystems", env=path, cwd=root.workspace / "sub")
    assert set((root.top / "ran").read_text().split()) == {"home"}
