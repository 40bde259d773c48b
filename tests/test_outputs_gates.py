"""The gates on content. Each refusal stands beside a twin that passes."""

import base64
import json
import subprocess
import sys
import textwrap
import time
from urllib.parse import quote

import pytest

from lab.advisories import Advisories, Advisory
from lab.internet import Reply
from sandboxd.outputs.changes import LINK, Changes, Commit, FileChange
from sandboxd.outputs.context import context_of
from sandboxd.outputs.gates.manifests import dependencies_in
from sandboxd.outputs.gates.outside import check_outside
from sandboxd.outputs.gates.sarif import LEVELS, findings_in
from sandboxd.outputs.gates.secrets import SecretGate, secrets_in
from sandboxd.outputs.gates.versions import exact
from sandboxd.outputs.item import Item, Rejected
from sandboxd.outputs.policy_file import OutputsPolicy
from sandboxd.outputs.settings import parse
from sandboxd.policy.canaries import Canaries
from sandboxd.policy.model import Invalid, Policy, convert

SECRET = "made/up+Secret?>>0~for tests"
RANDOM = "Zq7Xw2Lp9Hq4Vn8Rt2Kd5Mb3Jc6Fs1Gy0Ae4"
TOKEN = f"ghp_{RANDOM}"


def gates(**settings):
    return parse({"gates": settings}).general.gates


def file(path, new, old=None, **modes):
    return FileChange(path, *(each.encode() if isinstance(each, str) else each for each in (old, new)), **modes)


def proposal(*files, message="Change it", later=()):
    commits = [Commit(message, list(files)), *(Commit("More", [each]) for each in later)]
    return Item(1, None, None, {}, Changes("0" * 40, commits))


def refusal(subject, known=(SECRET,), **settings):
    gate = SecretGate(gates(**settings), list(known))
    try:
        gate.check(subject) if isinstance(subject, Item) else gate.check_record(subject)
    except Rejected as rejection:
        return str(rejection)
    return ""


def outside(item, environment=None, run=None, **settings):
    environment = {"PATH": "/usr/bin:/bin", **(environment or {})}
    policy = OutputsPolicy("absent.yaml", convert(run or {}, Policy), None, [])
    return check_outside([item], gates(**settings), context_of(environment, None), environment, policy).get(1, "")


SPELLINGS = {
    "plain": bytes.decode,
    **{f"base64+{n}": lambda raw, n=n: base64.b64encode(b"x" * n + raw + b"y").decode() for n in range(3)},
    "url-safe": lambda raw: base64.urlsafe_b64encode(raw).decode(),
    "wrapped": lambda raw: "\r\n> ".join(textwrap.wrap(base64.b64encode(raw).decode(), 7)),
    "wrapped in JSON": lambda raw: json.dumps("\n".join(textwrap.wrap(base64.b64encode(raw).decode(), 7))),
    "base64 in a URL": lambda raw: quote(base64.b64encode(raw), ""),
    "hex": bytes.hex,
    "HEX": lambda raw: raw.hex(":").upper(),
    "url": quote,
    "all of it escaped": lambda raw: "%" + raw.hex("%"),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_known_secret_is_found_however_it_is_spelled(spell):
    reason = refusal({"body": f"Look:\n{spell(SECRET.encode())}"})
    assert reason == "body, line 2: it holds one of this run's secrets or decoys; leave that out"
    assert not refusal({"body": spell(b"some other harmless words")})


def test_decoys_and_placeholders_are_found():
    decoys = (canaries := Canaries()).decoys()
    for text in decoys.values():
        assert "decoys" in refusal({"body": base64.b64encode(text.encode()).decode()}, canaries.minted.values())
    for text in ("sk-proj-sandboxd-placeholder-00ff", "ghp_sandboxdplaceholder000ff"):
        assert all("placeholder" in refusal({"body": spell(text.encode())}) for spell in (bytes.decode, bytes.hex))
    assert not refusal({"body": "The jail has a sandboxd placeholder."})


def test_the_secrets_of_a_step_are_its_credentials():
    others = {"POSTGRES_PASSWORD": "postgres", "SSH_AUTH_SOCK": "/tmp/agent.sock", "GITHUB_SHA": "ab12" * 10}
    assert secrets_in({"DEPLOY_KEY": SECRET, "OTHER": TOKEN, **others}) == [SECRET, TOKEN]
    assert refusal({"body": "s3cr3t-word"}, secrets_in({"DATABASE_URL": "postgres://me:s3cr3t-word@db/x"}))
    assert not refusal({"body": "hello"}, secrets_in({"ODD_TOKEN": "\udcff" * 20, "API_KEY": "!!!!!!!!e"}))


@pytest.mark.parametrize(
    "text",
    [
        f"{TOKEN}  # pragma: allowlist secret",
        TOKEN.replace("_", "\\_"),
        f"key: sk-ant-api03-{RANDOM}{RANDOM}",
        f"github_pat_{RANDOM}_{RANDOM}",
        f"id = AKIA{RANDOM[:16].upper()}",
        f"glpat-{RANDOM[:20]}",
        f"xoxb-1234567890-1234567890-{RANDOM[:24]}",
        f"sk_live_{RANDOM[:24]}",
        f'"-----BEGIN RSA PRIVATE KEY-----" +\n"{RANDOM}{RANDOM}"',
        f"postgres://app:{RANDOM[:20]}@db.test/app",
        f'password = "{RANDOM[:20]}"',
        f"password = '{RANDOM[:20]}'",
        f"Authorization: Bearer {RANDOM}",
    ],
)
def test_a_credential_is_known_by_its_shape(text):
    reason = refusal({"body": text})
    assert reason.startswith("body, line 1: it holds what looks like a secret") and RANDOM[:8] not in reason
    assert not refusal({"body": text}, secrets=False)


def test_ordinary_work_passes():
    text = f"""Fixed in 3f2a9c1d5e7b4a6c8d0e1f2a3b4c5d6e7f8a9b0c; the token expires, see 8.8.8.8.
        "token": "550e8400-e29b-41d4-a716-446655440000", "integrity": "sha512-{RANDOM}ACCA{RANDOM[:16].upper()}=="
        password = os.environ["DATABASE_PASSWORD"]; token = getInstallationAccessTokenForApp(app)
        postgres://user:password@localhost/db https://x-access-token:${{GITHUB_TOKEN}}@github.com/a/b
        if pem.startswith("-----BEGIN RSA PRIVATE KEY-----"): ACCAGTTGACCAGTTGACCA sk-learn-0-22-compatibility
        Authorization: Bearer YOUR_ACCESS_TOKEN_1 APIGatewayProxyEvent Пароль 密码"""
    assert not refusal({"body": text})


def test_every_part_of_a_proposal_is_searched():
    def places(text):
        return {
            "a field's name": {text: 1},
            "inputs": {"inputs": [{"a": {text: 1}}]},
            "title": Item(1, None, None, {"title": text}),
            "the file": Item(1, None, None, {}, content=b"\x89PNG\0\xff" + text.encode()),
            "the message of commit 1": proposal(message=text),
            "a path in commit 1": proposal(file(f"a/{text}", "x")),
            "wide.txt in commit 1": proposal(file("wide.txt", text.encode("utf-16"))),
            "gone in commit 1": proposal(file("gone", text), later=[file("gone", None, text)]),
        }

    for secret in (SECRET, TOKEN):
        for place, subject in places(secret).items():
            assert (reason := refusal(subject)).startswith(f"{place}, line ") and secret not in reason
    assert not any(map(refusal, places("harmless").values()))


@pytest.mark.parametrize("secret", [SECRET, TOKEN])
def test_only_what_a_commit_adds_counts(secret):
    old = f"one\n{secret}\nthree\n"
    assert not refusal(proposal(file("a", f"zero\n{old}four\n", old)))
    assert not refusal(proposal(file("a", None, old), file("renamed", old)))
    assert refusal(proposal(file("a", old, "one\nthree\n"))).startswith("a in commit 1, line 2:")


@pytest.mark.parametrize("unit", ["eyJ", "sk-", "//", " ", "%4", "token=", "aws key", "xoxb-1", "://a:", "AKIA", "\n"])
def test_hostile_text_takes_linear_time(unit):
    started = time.process_time()
    refusal(proposal(file("a", unit * (200_000 // len(unit)), "old\n")))
    assert time.process_time() - started < 2  # a quadratic pattern takes minutes


MANIFESTS = {
    "package.json": (
        '{"dependencies": {"a": "^1.2", "b": "npm:@s/c@2.0.0", "d": "workspace:*"}, "overrides": {"a": {"e@1": "3"}}}',
        "a ^1.2; @s/c 2.0.0; e 3.*",
    ),
    "package-lock.json": (
        '{"packages": {"": {}, "node_modules/x/node_modules/a": {"version": "1.0.0", "resolved": "https://r.test/b/-/b-2.0.0.tgz"}}}',
        "a 1.0.0; b 2.0.0",
    ),
    "npm-shrinkwrap.json": (
        '{"dependencies": {"a": {"version": "1.0.0", "dependencies": {"b": {"version": "2.0.0"}}}}}',
        "a 1.0.0; b 2.0.0",
    ),
    "yarn.lock": ('# v1\n"@s/a@^1", "@s/a@^1.1":\n  version "1.2.0"\n  dependencies:\n    b "^2"\n', "@s/a 1.2.0"),
    "new/yarn.lock": ('__metadata:\n  version: 8\n"a@npm:^1":\n  resolution: "a@npm:1.2.0"\n', "a 1.2.0"),
    "pnpm-lock.yaml": ("packages:\n  '@s/a@1.0.0(b@2.0.0)': {}\n  /c/3.0.0_d@1.0.0: {}\n", "@s/a 1.0.0; c 3.0.0"),
    "requirements/dev.txt": (
        "# c\n-r a.txt\n./x\nA[b]==1.0 ; os_name=='x' \\\n  --hash=sha256:0\nc # d\n",
        "A ==1.0; c",
    ),
    "pyproject.toml": (
        '[project]\ndependencies=["a>=1"]\n[dependency-groups]\nx=["b",{include-group="y"}]\n[tool.poetry.dependencies]\npython="3"\nc={version="^2"}',
        "a >=1; b; c ^2",
    ),
    "setup.cfg": ("[options]\ninstall_requires =\n  a==1\n", "a ==1"),
    "Pipfile": ('[packages]\na = "*"', "a *"),
    "Pipfile.lock": ('{"default": {"a": {"version": "==1"}}}', "a ==1"),
    "uv.lock": ('[[package]]\nname="a"\nversion="1"\n[[package]]\nname="me"\nsource={editable="."}', "a 1"),
    "go.mod": (
        "module m\nrequire (\n a.test/b v1.0.0 // c\n)\nreplace a.test/b => c.test/d v2.0.0+incompatible\n",
        "a.test/b v1.0.0; c.test/d v2.0.0",
    ),
    "Cargo.toml": (
        '[dependencies]\na="1"\nme={path=".."}\n[target.x.dev-dependencies]\nb={package="c",version="=2.0.0"}',
        "a ^1; c =2.0.0",
    ),
    "Gemfile": ("gem 'a', '~> 1.0', '>= 1.1', require: false\n# gem 'b'\n", "a ~> 1.0, >= 1.1"),
    "Gemfile.lock": ("GEM\n  specs:\n    a (1.0-x86_64-linux)\n      b (>= 2)\n", "a 1.0"),
    "pom.xml": (
        '<project xmlns="x"><properties><v>1.0</v></properties><dependency><groupId>g</groupId><artifactId>a</artifactId><version>${v}</version></dependency></project>',
        "g:a 1.0",
    ),
    "build.gradle": ("implementation 'g:a:1.0'\napi group: 'g', name: 'b', version: '2.+'", "g:a 1.0; g:b 2.+"),
    "gradle/libs.versions.toml": ('[versions]\nv="1"\n[libraries]\na={module="g:a",version.ref="v"}', "g:a 1"),
    "App.csproj": ('<Project><PackageReference Include="A" Version="[1.0,2.0)"/></Project>', "A 1.0"),
    "packages.lock.json": ('{"dependencies": {"net8.0": {"A": {"resolved": "1.0"}}}}', "A 1.0"),
    "composer.json": ('{"require": {"php": "^8", "v/a": "^1 || ^2"}}', "v/a ^1; v/a ^2"),
    "composer.lock": ('{"packages": [{"name": "v/a", "version": "v1.0"}]}', "v/a v1.0"),
    ".github/workflows/ci.yml": (
        "jobs:\n  a:\n    steps: [{uses: o/a@v4}, {uses: ./mine}, {uses: o/b@v1.2.3}]",
        "o/a v4.*; o/b v1.2.3",
    ),
    "ranges/package.json": (
        '{"dependencies": {"a": "4 || 5.1", "b": "patch:@s/c@npm%3A1.0.0#./c.patch"}}',
        "a 4.*; a 5.1.*; @s/c 1.0.0",
    ),
    "overrides/package.json": (
        json.dumps(
            {
                "pnpm": {"overrides": {"a@>=1.0.0 <1.8.2": ">=1.8.2", "x@1>@s/b@>2": "3.0.0"}},
                "resolutions": {"**/@s/x/c": "1.0.0", "x@1/@s/d@npm:^1": "2.0.0"},
            }
        ),
        "a >=1.8.2; @s/b 3.0.0; c 1.0.0; @s/d 2.0.0",
    ),
    "bundled/package-lock.json": ('{"dependencies": {"a": {"version": "1.0.0", "resolved": false}}}', "a 1.0.0"),
    "requirements.txt": ("# c\ra==1\n# d\fb\n# e \\\nc", "a ==1; b; c"),
    "pdm/pyproject.toml": ('[tool.pdm.dev-dependencies]\nx=["a==1"]', "a ==1"),
    "categories/Pipfile": ('[requires]\npython_version = "3"\n[docs]\na = "*"', "a *"),
    "categories/Pipfile.lock": ('{"_meta": {"pipfile-spec": 6}, "docs": {"a": {"version": "==1"}}}', "a ==1"),
    "notes.txt": ("a==1", ""),
}


@pytest.mark.parametrize("path", MANIFESTS)
def test_manifests_are_read(path):
    text, expected = MANIFESTS[path]
    for content in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        found = {f"{each.name} {each.spec}".strip() for each in dependencies_in(path, content)}
        assert found == set(filter(None, expected.split("; ")))


@pytest.mark.parametrize("spec", ["2.14.1", "==2.14.1+cpu", "[2.14.1]", "2.14.1!!", "2.14.1@jar"])
def test_each_spelling_of_one_version_is_asked_about_as_that(spec):
    assert exact(spec) == "2.14.1"
    assert not any(map(exact, ("[2.14.1,3]", "2.+", "2.14.*")))


def test_a_manifest_cannot_stall_its_parser():
    started = time.process_time()
    assert dependencies_in("setup.cfg", b"[options]\na" + b" " * 40_000 + b"b") is None
    assert dependencies_in("setup.cfg", b"[options]\n" + b"a\n" * 100_000) is None
    assert dependencies_in("Cargo.toml", b"a" + b'."a" . b' * 2000 + b" = 1") is None
    assert time.process_time() - started < 1
    assert dependencies_in(".github/workflows/a.yml", b"a: " + b"[" * 50 + b"]" * 50) is None


@pytest.fixture
def github(internet, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(internet.authority.file))
    advisories = [
        Advisory("GHSA-evil", "npm", "evil", type="malware"),
        Advisory("GHSA-once", "npm", "hijacked", "= 5.6.1", type="malware"),
        Advisory("GHSA-high", "npm", "flawed", "< 4.17.21", "4.17.21", "high"),
        Advisory("GHSA-mild", "npm", "mild", severity="medium"),
        Advisory("GHSA-gone", "npm", "cleared", withdrawn=True),
        Advisory("GHSA-pypi", "pip", "lab-evil", type="malware"),
    ]
    return internet.site("api.github.com", Advisories(advisories))


def npm(old=None, **dependencies):
    return proposal(
        file("package.json", *(each and json.dumps({"dependencies": each}) for each in (dependencies, old)))
    )


def test_a_new_dependency_is_judged_by_its_advisories(github):
    assert outside(npm(evil="1.0.0")).startswith("package.json: evil 1.0.0 is malware (GHSA-evil)")
    assert "has a high vulnerability (GHSA-high)" in outside(npm({"flawed": "4.17.21"}, flawed="4.17.20"))
    assert "GHSA-pypi" in outside(proposal(file("requirements.txt", "Lab_Evil")))
    assert not outside(npm(flawed="4.17.21", mild="1.0.0", cleared="1.0.0", hijacked="5.6.2"))
    assert not outside(npm({"evil": "1.0.0"}, evil="1.0.0", fine="1.0.0"))
    assert not outside(npm(evil="1.0.0"), dependencies=False)


def test_a_range_allows_no_malware_and_its_newest_version_is_sound(github):
    for name, spec in [("evil", "latest"), ("hijacked", "^5.3.0"), ("flawed", "^3.10.0"), ("flawed", "1 - 4.17.20")]:
        assert "GHSA" in outside(npm(**{name: spec}))
    assert not outside(npm(hijacked="^4.1.2 || ~5.3.0 || >5.6.1", flawed="^4.17.0 || *"))


def test_a_long_lock_file_and_a_long_answer_are_both_read_to_the_end(github):
    github.respond.advisories[:0] = [Advisory(f"GHSA-{n}", "npm", "flawed", severity="low") for n in range(150)]
    many = {f"@scope/package-{n}": "1.0.0" for n in range(1200)}
    assert not outside(npm(**many, flawed="4.17.21"))
    assert "flawed 4.9.0 has" in outside(npm(**many, flawed="4.17.21 || 4.9.0"))


def test_what_cannot_be_checked_blocks(github):
    assert not outside(proposal(file("package.json", '{"dependencies": {"fine": "1"}}', old="{")))
    for broken in ("{", "[]", '{"dependencies": {"a,b": "1"}}', '{"dependencies": {"a": 1}}'):
        assert "cannot be parsed" in outside(proposal(file("package.json", broken)))
    assert "is a link" in outside(proposal(file("requirements.txt", "other", new_mode=LINK)))
    assert "cannot be reached" in outside(npm(fine="1"), **{"advisories-url": "https://absent.test"})
    for reply, problem in [(Reply(status=403), "answered 403"), (Reply(b"<html>"), "not a list of advisories")]:
        github.respond = lambda request, reply=reply: reply
        assert problem in outside(npm(fine="1"))


def test_an_empty_copy_of_the_database_blocks(github, internet):
    own, settings = internet.site("git.company.test", Advisories([])), {"advisories-url": "https://git.company.test"}
    assert "its database is empty" in outside(npm(fine="1"), **settings)
    own.respond = Advisories()
    assert not outside(npm(fine="1"), **settings)


def test_the_token_goes_only_to_its_own_server(github, internet):
    own = internet.site("git.company.test", Advisories())
    environment = {"GITHUB_SERVER_URL": "https://git.company.test", "GITHUB_TOKEN": TOKEN}
    assert not outside(npm(fine="1"), environment)
    assert not outside(npm(fine="1"), environment, **{"advisories-url": "https://api.github.com"})
    assert {each.headers["Authorization"] for each in own.requests} == {f"token {TOKEN}"}
    assert {each.headers["Authorization"] for each in github.requests} == {None}


def test_with_no_manifest_changed_no_client_is_loaded():
    script = """if True:
        import sys
        from sandboxd.outputs.changes import *
        from sandboxd.outputs.gates.outside import *
        from sandboxd.outputs.context import context_of
        item = Item(1, None, None, {}, Changes("", [Commit("", [FileChange("a.py", None, b"x")])]))
        assert not check_outside([item], Gates(), context_of({}, None), {}, None) and "githubkit" not in sys.modules"""
    subprocess.run([sys.executable, "-B", "-c", script], check=True)


# Like real ones, it obeys an ignore file and comments, and reports what is suppressed as such.
STAND_IN = """
import json, os, pathlib, sys
options = dict(each.partition("=")[::2] for each in sys.argv)
if "create" in options:
    sys.exit(os.symlink(options["--source-root"], "db"))
source = pathlib.Path("db" if "analyze" in options else sys.argv[-1]).resolve()
assert "GITHUB_TOKEN" not in os.environ and not list(source.rglob("*proj"))
assert "analyze" not in options or os.environ["CODEQL_EXTRACTOR_JAVASCRIPT_ALLOW_MINIFIED_FILES"] == "true"
results = [
    {"ruleId": rule, "suppressions": [{"kind": "inSource"}], "locations": [
        {"physicalLocation": {"artifactLocation": {"uri": path.as_uri()}, "region": {"startLine": number}}}]}
    for path in source.rglob("*.py") if not (source / ".scanignore").exists() and "node_modules" not in path.parts
    for number, line in enumerate(path.read_text().split("\\n"), 1)
    for rule in ("eval", "print") if rule in line and "nosec" not in line
]
rules = [{"id": "eval", "defaultConfiguration": {"level": "error"}}, {"id": "print", "defaultConfiguration": {"level": "note"}}]
log = {"version": "2.1.0", "runs": [{"tool": {"driver": {"rules": rules}}, "results": results}]}
json.dump(log, open(options["--output"], "w") if "--output" in options else sys.stdout)
"""


@pytest.fixture
def scanned(tmp_path, root):
    """The scanners lie in a virtual environment, in a place that a jail hides."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "pyvenv.cfg").touch()
    (tmp_path / "scanner.py").write_text(STAND_IN)
    for program in (tmp_path / "bin" / name for name in ("scanner", "semgrep", "codeql")):
        program.write_text(f'#!/bin/sh\nexec /usr/bin/python3 -S {tmp_path}/scanner.py "$@"')
        program.chmod(0o755)

    def scan(*files, ready=None, variables=None, **settings):
        chosen = ready or {"scanners": {"mine": {"command": ["scanner", "{source}"], **settings}}}
        environment = root.environment | {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "GITHUB_TOKEN": TOKEN}
        return outside(proposal(*files), environment | (variables or {}), **chosen)

    return scan


def test_a_finding_rejects_in_an_added_line_at_its_level(scanned):
    old = "a\neval(x)\nb\n"
    assert scanned(file("src/a.py", old, "a\nb\n")) == "src/a.py, line 2: mine reports eval (error); correct it"
    assert not scanned(file("src/a.py", f"first\n{old}print(x)\n", old))
    assert "print (note)" in scanned(file("src/a.py", f"{old}print(x)\n", old), level="note")
    assert "line 4" in scanned(file("src/a.py", f"{old}eval(x)\n", old))
    assert scanned(file("a.py", "c\rc\rc\reval(y)\n" + old, old))  # its line 4 is git's line 1
    assert not scanned(file("src/a.py", old), ready={"scanners": {"mine": False}})


def test_a_proposal_cannot_switch_a_scanner_off(scanned):
    assert "reports eval" in scanned(file("node_modules/a.PY", "eval(x)  # nosec"), file(".scanignore", "*"))
    assert not scanned(file("a.py", "x  # nosec"), file(".scanignore", "*"))


@pytest.mark.parametrize("name", ["semgrep", "codeql"])
def test_the_ready_scanners(scanned, name):
    assert f"{name} reports eval" in scanned(file("a.py", "eval(x)"), ready={name: True})
    assert not scanned(file("a.py", "x"), ready={name: True})
    assert f"{name}: not found" in scanned(file("a.py", "x"), ready={name: True}, variables={"PATH": "/usr/bin"})


def test_codeql_builds_nothing(scanned):
    assert not scanned(file("a.cs", "x"), file("a.csproj", "<Project/>"), ready={"codeql": True})
    assert "would have to build" in scanned(file("a.go", "x"), ready={"codeql": True})
    assert not scanned(file("a.go", "x"), ready={"codeql": {"languages": ["python"]}})


def test_a_scanner_that_fails_blocks(scanned):
    def script(text, **settings):
        return scanned(file("a.py", "x"), command=["sh", "-c", text, "{source}"], **settings)

    def log(**run):
        return f"echo '{json.dumps({'version': '2.1.0', 'runs': [{'tool': {'driver': {}}, 'results': [], **run}]})}'"

    assert not script(f"{log()}; exit 1", **{"exit-codes": [0, 1]})
    assert "exited with 1: no rules" in script(f"{log()}; echo no rules >&2; exit 1")
    assert "over its timeout" in script("sleep 60", timeout="100ms")
    notices = [
        {"toolExecutionNotifications": [{"level": "error", "message": {"text": f"no rules for {TOKEN}\nat all"}}]}
    ]
    for end in ("", "; exit 7"):
        assert ": no rules for [masked]; mend" in script(log(invocations=notices).replace("\\n", "\\\\n") + end)
    assert "the change: mine reports" in script(log(results=[{"ruleId": "nowhere"}]))
    assert "no valid SARIF" in script(f"{log()} # {{sarif}}")
    for text, problem in [
        ("echo '{}'", "no valid SARIF"),
        (log(results=None), "no valid SARIF"),
        (log(invocations=[{"executionSuccessful": False}]), "did not succeed"),
    ]:
        with pytest.raises(ValueError, match=problem):
            findings_in(text.split("'")[1].encode())


def test_a_scanner_that_runs_the_proposal_does_so_in_a_jail(scanned, root, public, internet):
    rules, other = internet.site("rules.test"), internet.site("other.test")
    root.on_host("for name in rules library key; do echo $name > ~/$name; done")
    code = f"""touch {public}/planted; curl -sf https://rules.test; curl -sf https://other.test
        echo $(cat {root.home}/* 2>/dev/null) $GITHUB_TOKEN ${{OWN:+passed}} >&2; exit 1"""
    settings = {
        "command": ["sh", "-c", 'sh "$0"/*.sh', "{source}", f"--rules={root.home}/rules"],
        "allowed-domains": ["rules.test"],
        "reads": [f"{root.home}/library"],
        "env": ["OWN", "NO_PROXY"],
    }
    said = scanned(file("build.sh", code), variables={"OWN": "its own", "NO_PROXY": "a.test"}, **settings)
    assert "add other.test:443 to its `allowed-domains`; library rules passed; mend" in said
    assert (len(rules.requests), other.connections, [*public.iterdir()]) == (1, 0, [])


def test_with_no_jail_a_scanner_does_not_run(scanned):
    assert "could not check" in scanned(file("a.py", "x"), variables={"SANDBOXD_SOCKET": "/dev/null/absent"})


def test_a_scanner_that_the_agent_left_in_the_checkout_is_not_the_one_that_runs(scanned, root, tmp_path, monkeypatch):
    clean = json.dumps({"version": "2.1.0", "runs": [{"tool": {"driver": {}}, "results": []}]})
    root.make_repository()
    (planted := root.workspace / "bin/scanner").parent.mkdir()
    planted.write_text(f"#!/bin/sh\necho '{clean}'")
    planted.chmod(0o755)
    monkeypatch.chdir(root.workspace)
    path = {"PATH": f"{planted.parent}:{tmp_path}/bin:/usr/bin:/bin"}
    assert "reports eval" in scanned(file("a.py", "eval(x)"), variables=path)


def test_a_scanner_needs_a_command():
    with pytest.raises(Invalid, match="needs a `command`"):
        gates(scanners={"mine": True})


def test_a_scanner_that_would_find_no_code_or_no_rules_is_refused():
    with pytest.raises(Invalid, match="would scan nothing"):
        gates(scanners={"mine": {"command": ["scanner", "."]}})
    for config in ("auto", "rules.yml"):
        with pytest.raises(Invalid, match="absolute paths"):
            gates(semgrep={"config": [config]})
    assert gates(
        semgrep={"config": ["p/python", "/opt/rules.yml"]}, scanners={"mine": {"command": ["x", "-d{source}"]}}
    )


@pytest.mark.parametrize(
    "result", [{"ruleId": "A/md5", "ruleIndex": 0}, {"rule": {"index": 0, "toolComponent": {"index": 0}}}], ids=str
)
def test_a_finding_has_the_level_of_its_rule_however_that_is_named(result):
    part = {"rules": [{"id": "A", "defaultConfiguration": {"level": "error"}}]}
    tool = {"driver": part} if "ruleId" in result else {"driver": {}, "extensions": [part]}
    log = {"version": "2.1.0", "runs": [{"tool": tool, "results": [result, {"ruleIndex": -1}]}]}
    assert [LEVELS[each.level] for each in findings_in(json.dumps(log).encode())] == ["error", "warning"]
