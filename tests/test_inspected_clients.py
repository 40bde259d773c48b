"""Real tools on inspected hosts: they trust the run's authority, and use credentials that they never hold."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from lab import registries
from lab.git import git_server
from lab.internet import Reply
from lab.system import trust_in_java
from tests.company import forget_trust_variables, write
from tests.test_credentials import SECRET, basic, private
from tests.test_inspection import targets
from tests.test_toolchains import PYTHON_PROJECT, URL, node_project
from tests.test_url_rules import TOKEN

pytestmark = pytest.mark.heavy

CREDENTIAL = "--credential=T@registry.test"
SET = {"env": {"T": SECRET}}
JAVA = """
public class Get { public static void main(String[] urls) throws Exception {
    for (String url : urls) System.out.print(new String(new java.net.URL(url).openStream().readAllBytes()));
} }"""


def as_json(value):
    return Reply(json.dumps(value).encode(), headers={"Content-Type": "application/json"})


def test_gh_reads_and_cannot_write(anyone, internet):
    def api(request):
        if request.target != "/graphql":
            return as_json({"login": "octocat"})
        issues = {"totalCount": 1, "nodes": [{"number": 7, "title": "A private bug"}], "pageInfo": {}}
        return as_json({"data": {"repository": {"id": "R", "hasIssuesEnabled": True, "issues": issues}}})

    site = internet.site("api.github.com", private(api, f"Bearer {TOKEN}"))
    script = """
        gh api user --jq .login; gh issue list -R org/app --json title --jq '.[].title'
        gh issue create -R org/app -t a -b b || echo no issue; gh api -X DELETE repos/org/app > /dev/null || echo kept
    """
    done = anyone.run(script, "--credential=GH_TOKEN@api.github.com", env={"GH_TOKEN": TOKEN})
    assert done.stdout == "octocat\nA private bug\nno issue\nkept\n", done.stderr
    assert "POST /graphql is not a read" in done.stderr
    assert set(targets(site)) == {"GET /user", "POST /graphql"}
    assert not any(b"mutation" in request.body for request in site.requests)


def test_git_lfs_downloads_and_cannot_upload(root, internet, tmp_path):
    content = b"large " * 1000
    name, git = hashlib.sha256(content).hexdigest(), git_server(tmp_path)

    def forge(request):
        if request.target.endswith("/objects/batch"):
            link = {"download": {"href": f"https://github.com/media/{name}"}}
            batch = {"objects": [{"oid": name, "size": len(content), "actions": link}]}
            return Reply(json.dumps(batch).encode(), headers={"Content-Type": "application/vnd.git-lfs+json"})
        return Reply(content) if request.target.startswith("/media") else git(request)

    site = internet.site("github.com", private(forge, basic("x-access-token", TOKEN), f"Bearer {TOKEN}"))
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{name}\nsize {len(content)}\n"
    write(root, root.workspace, {"big": pointer, ".gitattributes": "big filter=lfs -text\n"})
    root.make_repository()
    subprocess.run(["git", "clone", "-q", "--bare", root.workspace, tmp_path / "org/app.git"], check=True)
    script = """cd /tmp; git lfs install > /dev/null; git clone -q https://github.com/org/app.git; cd app; wc -c < big
        git lfs push --all origin > /dev/null || echo not pushed"""
    done = root.run(script, "--credential=GH_TOKEN@github.com", env={"GH_TOKEN": TOKEN})
    assert done.stdout == "6000\nnot pushed\n", done.stderr
    assert not any(b'"upload"' in request.body for request in site.requests)


def test_npm_installs_from_a_private_registry_and_cannot_publish(anyone, internet):
    site = internet.site("registry.test", private(registries.npm_registry(URL, "@company/tiny"), f"Bearer {SECRET}"))
    write(anyone, anyone.home, {".npmrc": f"@company:registry={URL}/\n//registry.test/:_authToken={SECRET}\n"})
    write(anyone, anyone.workspace, node_project("@company/tiny"))
    trusting = {"npm_config_cafile": str(internet.authority.file)}  # the machine's own settings may name another
    assert "E401" in anyone.run("npm install", "--allow-domains=registry.test", env=trusting).stderr
    site.requests.clear()
    script = """npm install && npm test; cat ~/.npmrc; npm pkg set name=@company/app version=1.0.0
        npm publish --//registry.test/:_authToken=$T || echo not published"""
    done = anyone.run(script, CREDENTIAL, **SET)
    assert "pass 1" in done.stdout and "not published" in done.stdout and SECRET not in done.stdout
    assert {request.method for request in site.requests} == {"GET"} and "PUT /@company%2fapp" in done.stderr


@pytest.mark.parametrize("install", ["python3 -m venv .venv; .venv/bin/pip install -r requirements.txt", "./uv sync"])
def test_pip_and_uv(alice, internet, install):
    internet.site("registry.test", private(registries.python_index(), basic("__token__", SECRET)))
    write(alice, alice.workspace, PYTHON_PROJECT)
    alice.on_host(f"cp {Path(sys.executable).with_name('uv')} .")
    variables = {"T": SECRET} | dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), f"{URL}/simple")
    script = f"set -e; {install}; .venv/bin/python -m unittest 2>&1"
    assert "Ran 1 test" in alice.output(script, f"{CREDENTIAL},user=__token__", env=variables)


def test_a_root_that_only_a_tools_settings_name_is_still_trusted(alice, internet):
    internet.site("registry.test", registries.npm_registry(URL))
    forget_trust_variables(alice, internet)
    settings = {".npmrc": f"registry={URL}\ncafile={alice.home}/ca.pem", "ca.pem": internet.authority.file.read_text()}
    write(alice, alice.home, settings)
    assert alice.output("npm view tiny name", "--allow-domains=registry.test", "--allow-urls=other.test/*") == "tiny\n"


def test_go_and_node(alice, internet):
    internet.site("registry.test", private(registries.go_proxy(), f"Bearer {SECRET}"))
    fetch = f"fetch('{URL}/{registries.GO_MODULE}/@v/list').then(reply => console.log(reply.status))"
    script = f'set -e; go mod init app; go get {registries.GO_MODULE}; node -e "{fetch}"'
    assert alice.output(script, CREDENTIAL, env={"T": SECRET, "GOPROXY": URL, "GOSUMDB": "off"}) == "200\n"


@pytest.mark.parametrize("kind", ["JKS", "PKCS12"])
def test_the_jvm_trusts_it_beside_its_own_roots(anyone, internet, etc, kind):
    internet.site("registry.test"), internet.site("untouched.test")
    trust_in_java(internet.authority.file)
    if kind == "PKCS12":  # with no password, as a JDK has shipped it since 18
        (store := etc / "ssl/certs/java/cacerts").unlink()
        bare = ["-J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE", "-J-Dkeystore.pkcs12.macAlgorithm=NONE"]
        command = ["keytool", *bare, "-importcert", "-noprompt", "-storetype", kind, "-keystore", store]
        subprocess.run([*command, "-file", internet.authority.file], check=True, capture_output=True)
    write(anyone, anyone.workspace, {"Get.java": JAVA})
    script = f"env -i $(which java) Get.java {URL} https://untouched.test 2>&1"
    seen = anyone.output(script, "--allow-urls=registry.test/*", "--allow-domains=untouched.test")
    assert seen == "hello from registry.test\nhello from untouched.test\n"


def test_chromium_trusts_it(alice, internet):
    internet.site("registry.test")
    script = f"chromium --headless --no-sandbox --dump-dom {URL}"
    assert "hello from registry.test" in alice.output(script, "--allow-urls=registry.test/*")
