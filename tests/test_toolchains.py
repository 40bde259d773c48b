"""Real builds fetch from a company's mirror and pass their tests, with no flag but --allow-domains."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from lab import registries
from lab.internet import Reply
from lab.places import CHECKOUT
from lab.system import trust_in_java
from tests.company import forget_trust_variables, write

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("etc")]

TOOLCHAINS = CHECKOUT / ".tools/toolchains"
ALLOW = ("--allow-domains", "registry.test")
URL = "https://registry.test"
PASSWORD = "made0up0canary"
WITH_PASSWORD = f"https://builder:{PASSWORD}@registry.test"

PYTHON_PROJECT = {
    "requirements.txt": "tiny\n",
    "pyproject.toml": '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["tiny"]\n',
    "test_app.py": """
import multiprocessing, unittest, tiny
class Test(unittest.TestCase):
    def test_answer(self):
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            self.assertEqual(pool.apply(tiny.answer), 42)
""",
}


def node_project(package):
    return {
        "package.json": json.dumps({"scripts": {"test": "node --test"}, "dependencies": {package: "1"}}),
        "app.test.js": f"require('node:test')('answer', () => require('assert').equal(require('{package}').answer(), 42))",
    }


def build(caller, script, *first_on_path, env=None):
    """Returns all that it printed, having checked that the home on the host is as it was and no password showed."""
    listing = "find ~ -xdev -printf '%p %s %T@ %m\\n' | sort"
    before = caller.on_host(listing)
    path = ":".join(map(str, [*first_on_path, os.environ["PATH"]]))
    said = caller.output(f"set -e; exec 2>&1; {script}; env", *ALLOW, env={"PATH": path} | (env or {}))
    assert caller.on_host(listing) == before
    assert PASSWORD not in said
    return said


def fetched(site, suffix):
    assert [request.target for request in site.requests if request.headers["Authorization"]] == []
    return any(request.target.endswith(suffix) for request in site.requests)


def install_node(caller, prefix):
    """As Node's own archive unpacks, which is all that nvm and actions/setup-node do with it."""
    npm = Path(shutil.which("npm")).resolve().parents[1]
    caller.on_host(
        f"""mkdir -p {prefix}/bin {prefix}/lib/node_modules; cp {shutil.which("node")} {prefix}/bin
        cp -rL {npm} {prefix}/lib/node_modules/npm; ln -s ../lib/node_modules/npm/bin/npm-cli.js {prefix}/bin/npm"""
    )


@pytest.fixture
def builder(anyone, internet):
    # Node and pip carry roots of their own, so a company's machines set these two anyway.
    forget_trust_variables(anyone, internet, but="NODE_EXTRA_CA_CERTS PIP_CERT")
    yield anyone
    shutil.rmtree(anyone.home)


def test_pip_under_pyenv(builder, internet):
    site = internet.site("registry.test", registries.python_index())
    del builder.environment["PIP_CERT"]
    settings = f"[global]\nindex-url = {WITH_PASSWORD}/simple\ncert = {builder.home}/company.pem\n"
    write(builder, builder.home, {".config/pip/pip.conf": settings, "company.pem": internet.authority.file.read_text()})
    write(builder, builder.workspace, PYTHON_PROJECT | {".python-version": "company\n"})
    builder.on_host(
        f"""mkdir -p ~/.pyenv ~/.cache/pip; cd ~/.pyenv; cp -r {TOOLCHAINS}/pyenv/libexec {TOOLCHAINS}/pyenv/pyenv.d .
        /usr/bin/python3 -m venv --copies --without-pip versions/company; libexec/pyenv rehash"""
    )
    script = """python -c 'import sys; print(sys.prefix)'; python -m venv .venv
        .venv/bin/pip install -r requirements.txt; .venv/bin/python -m unittest"""
    said = build(builder, script, builder.home / ".pyenv/shims")
    assert said.startswith(f"{builder.home}/.pyenv/versions/company\n") and "Ran 1 test" in said
    assert fetched(site, ".whl")


def test_uv(builder, internet):
    site = internet.site("registry.test", registries.python_index())
    settings = f'tls-ca-store = "system"\n[[index]]\nurl = "{WITH_PASSWORD}/simple"\ndefault = true\n'
    write(builder, builder.home, {".config/uv/uv.toml": settings})
    write(builder, builder.workspace, PYTHON_PROJECT)
    builder.on_host(f"mkdir -p ~/.local/bin ~/.cache/uv; cp {Path(sys.executable).with_name('uv')} ~/.local/bin")
    assert "Ran 1 test" in build(builder, "uv run python -m unittest", builder.home / ".local/bin")
    assert fetched(site, ".whl")
    assert builder.on_host(".venv/bin/python -c 'import tiny; print(tiny.answer())'") == "42\n"


def test_npm_under_nvm(builder, internet):
    site = internet.site("registry.test", registries.npm_registry(URL))
    install_node(builder, prefix := builder.home / ".nvm/versions/node/v20")
    write(builder, builder.home, {".npmrc": f"\ufeffregistry={URL}\r\n//registry.test/:_authToken={PASSWORD}\r\n"})
    write(builder, builder.workspace, node_project("tiny"))
    builder.on_host("npm install --package-lock-only")
    site.requests.clear()
    said = build(builder, "node -p process.execPath; npm ci; npm test", prefix / "bin")
    assert said.startswith(f"{prefix}/bin/node\n") and "pass 1" in said
    assert fetched(site, ".tgz")


def test_npm_as_setup_node_leaves_it_in_the_actions_tool_cache(builder, internet):
    site = internet.site("registry.test", registries.npm_registry(URL, "@company/tiny"))
    work = builder.home / "actions-runner/_work"
    install_node(builder, prefix := work / "_tool/node/20.0.0/x64")
    settings = f"//registry.test/:_authToken=${{NODE_AUTH_TOKEN}}\n@company:registry={URL}/\nalways-auth=false"
    write(builder, work, {"../.runner": "{}", "_temp/.npmrc": settings})
    write(builder, checkout := work / "app/app", node_project("@company/tiny"))
    builder.workspace = checkout
    job = {
        "RUNNER_TOOL_CACHE": f"{work}/_tool",
        "RUNNER_TEMP": f"{work}/_temp",
        "NPM_CONFIG_USERCONFIG": f"{work}/_temp/.npmrc",
        "NODE_AUTH_TOKEN": PASSWORD,
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
    }
    said = builder.output("node -p process.execPath; npm install && npm test", *ALLOW, env=job)
    assert said.startswith(f"{prefix}/bin/node\n") and "pass 1" in said
    assert fetched(site, ".tgz")


def test_yarn(alice, internet):
    site = internet.site("registry.test", registries.npm_registry(URL))
    write(alice, alice.home, {".yarnrc": f'registry "{WITH_PASSWORD}"\n'})
    write(alice, alice.workspace, node_project("tiny"))
    assert "pass 1" in build(alice, "yarnpkg install; yarnpkg test", env={"NODE_PATH": "/usr/share/nodejs"})
    assert fetched(site, ".tgz")


def test_cargo_under_rustup(builder, internet):
    site = internet.site("registry.test", registries.cargo_registry(URL))
    settings = f"""[source.crates-io]\nreplace-with = "company"
[registries.company]\nindex = "sparse+{URL}/"\ntoken = "{PASSWORD}"\n"""
    write(builder, builder.home, {".cargo/config.toml": settings})
    manifest = '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n[dependencies]\ntiny = "1"\n'
    source = "#[test]\nfn answer() { assert_eq!(tiny::answer(), 42); }\n"
    write(builder, builder.workspace, {"Cargo.toml": manifest, "src/lib.rs": source})
    toolchain = builder.home / ".rustup/toolchains/company"
    builder.on_host(
        f"""mkdir -p {toolchain} ~/.cargo/bin; cd ~/.cargo/bin; cp {TOOLCHAINS}/rustup .
        for proxy in cargo rustc rustdoc; do ln -s rustup $proxy; done"""
    )
    with ExitStack() as undo:  # too large to copy
        subprocess.run(["mount", "--bind", "-o", "ro", TOOLCHAINS / "rust", toolchain], check=True)
        undo.callback(subprocess.run, ["umount", "--lazy", toolchain], check=True)
        builder.on_host("~/.cargo/bin/rustup default company")
        said = build(builder, "rustc --print sysroot; cargo test", builder.home / ".cargo/bin")
    assert said.startswith(f"{toolchain}\n") and "1 passed" in said
    assert fetched(site, "/download")


def test_go(builder, internet):
    site = internet.site("registry.test", registries.go_proxy())
    source = f"""package app\nimport ("testing"; "{registries.GO_MODULE}")
func TestAnswer(t *testing.T) {{ if tiny.Answer() != 42 {{ t.Fail() }} }}"""
    write(builder, builder.workspace, {"go.mod": "module app\ngo 1.19\n", "app_test.go": source})
    builder.on_host(f"mkdir -p ~/go/pkg/mod ~/.cache/go-build; go env -w GOPROXY={WITH_PASSWORD} GOSUMDB=off")
    assert "--- PASS: TestAnswer" in build(builder, "go mod tidy; go test -v")
    assert fetched(site, ".zip")


def test_maven(builder, internet):
    site = internet.site("registry.test", registries.maven_repository())
    trust_in_java(internet.authority.file)
    settings = f"""<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
        <servers><server><id>company</id><username>builder</username><password>{PASSWORD}</password></server></servers>
        <mirrors><mirror><id>company</id><mirrorOf>*</mirrorOf><url>{URL}</url></mirror></mirrors></settings>"""
    write(builder, builder.home, {".m2/settings.xml": settings})
    plugins = ""
    for name in ("resources", "compiler", "surefire"):
        versions = registries.DEBIANS_MAVEN_REPOSITORY.glob(f"org/apache/maven/plugins/maven-{name}-plugin/*/*.jar")
        plugins += f"<plugin><artifactId>maven-{name}-plugin</artifactId><version>{next(versions).parent.name}</version></plugin>"
    pom = f"""<project><modelVersion>4.0.0</modelVersion><groupId>test.lab</groupId><artifactId>app</artifactId><version>1</version>
        <properties><maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target></properties>
        <dependencies>
          <dependency><groupId>test.lab</groupId><artifactId>tiny</artifactId><version>1</version></dependency>
          <dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version></dependency>
        </dependencies><build><plugins>{plugins}</plugins></build></project>"""
    source = "public class AppTest { @org.junit.Test public void answer() { org.junit.Assert.assertEquals(42, tiny.Tiny.answer()); } }"
    write(builder, builder.workspace, {"pom.xml": pom, "src/test/java/AppTest.java": source})
    assert "Tests run: 1, Failures: 0, Errors: 0" in build(builder, "mvn test; cat ~/.m2/settings.xml")
    assert fetched(site, "tiny-1.jar")
    assert "connect" not in {event["via"] for event in builder.events("network.verdict")}


def test_make_with_gcc(builder, internet):
    internet.site("registry.test", lambda request: Reply(b"int answer(void) { return 42; }\n"))
    rules = f"check: app\n\t./app\napp: app.o tiny.o\ntiny.c:\n\tcurl -fsSO {URL}/tiny.c\n"
    source = '#include <stdio.h>\nint answer(void);\nint main(void) { printf("answer %d\\n", answer()); }\n'
    write(builder, builder.workspace, {"Makefile": rules, "app.c": source})
    assert "answer 42" in build(builder, "make -j2 check")
    assert builder.on_host("make --question app; ./app") == "answer 42\n"


def test_headless_chromium_needs_its_own_sandbox_off(alice, internet):
    page = b"<body><script>document.body.textContent = 'answer ' + 6 * 7</script>"
    internet.site("registry.test", lambda request: Reply(page, headers={"Content-Type": "text/html"}))
    browse = "chromium --headless --dump-dom http://registry.test"
    refused = alice.run(browse, *ALLOW)
    assert refused.returncode != 0 and "sandbox" in refused.stderr.partition("sandboxd:")[0]
    assert "answer 42" in alice.output(f"{browse} --no-sandbox --screenshot=page.png", *ALLOW)
    assert (alice.workspace / "page.png").read_bytes().startswith(b"\x89PNG")
