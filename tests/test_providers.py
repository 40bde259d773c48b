"""Each provider, and each source of its key: the caller, a job's OIDC token, and the operator's file."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from firewall.masking import MAX_SECRETS
from lab.clouds import ACCOUNT, JOB, POOL, REGION, ROLE, Clouds, is_signed
from lab.daemon import Daemon
from lab.internet import Reply
from lab.models import OUTPUT_TOKENS, ScriptedModel
from lab.places import scratch
from proxy.llm import credentials
from proxy.llm.policy import Upstream
from sandboxd.errors import Refusal
from sandboxd.jail.protocol import LLM_PORT
from sandboxd.policy.operator_file import read_operator
from tests.caller import KEY

GEMINI = "/v1beta/models/m:generateContent"
VERTEX = "/publishers/google/models/m:generateContent"
AZURE = "/openai/deployments/m/chat/completions?api-version=2024-10-21"
CHAT, MESSAGES, CONVERSE = "/v1/chat/completions", "/v1/messages", "/model/m/converse"
BEDROCK_HOST = f"bedrock-runtime.{REGION}.amazonaws.com"
BEARER = ("authorization", f"Bearer {KEY}")
CARRIERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key", "x-amz-security-token")
# What the agent asks for, the key's variable, the base URL's variable, and the header that carries the key.
PROVIDERS = {
    "anthropic": (MESSAGES, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", ("x-api-key", KEY)),
    "openai": (CHAT, "OPENAI_API_KEY", "OPENAI_BASE_URL", BEARER),
    "copilot": (CHAT, "COPILOT_GITHUB_TOKEN", "COPILOT_API_URL", BEARER),
    "gemini": (GEMINI, "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", ("x-goog-api-key", KEY)),
    "vertex": (f"/v1{VERTEX}", "GOOGLE_API_KEY", "GOOGLE_VERTEX_BASE_URL", ("x-goog-api-key", KEY)),
    "azure": (AZURE, "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", ("api-key", KEY)),
    "bedrock": (CONVERSE, "AWS_BEARER_TOKEN_BEDROCK", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", BEARER),
}
EVERY_LLM = [f"--llm={name}" for name in PROVIDERS]
PLACES = {"AWS_REGION": REGION, "AZURE_OPENAI_ENDPOINT": "https://ours.openai.azure.com/"}
KEYS = {key: KEY for _, key, _, _ in PROVIDERS.values()} | PLACES
DEFAULT_URLS = [
    f"api.anthropic.com{MESSAGES}",
    f"api.openai.com{CHAT}",
    "api.githubcopilot.com/chat/completions",
    f"generativelanguage.googleapis.com{GEMINI}",
    f"aiplatform.googleapis.com/v1{VERTEX}",
    f"ours.openai.azure.com{AZURE}",
    BEDROCK_HOST + CONVERSE,
]


def call(name, path=None):
    """With a credential of the agent's own in every header that could carry one."""
    theirs = " ".join(f"-H '{header}: theirs'" for header in CARRIERS)
    body = {"anthropic_version": "bedrock-2023-05-31"} if str(path).endswith("/invoke") else {"model": "m"}
    url = f"http://127.0.0.1:{LLM_PORT}/{name}{path or PROVIDERS[name][0]}"
    return f"""curl -sSi {theirs} '{url}' -d '{json.dumps(body)}'; echo;"""


EVERY_CALL = "".join(map(call, PROVIDERS))


def models_at(internet, *urls):
    return [internet.site(url.partition("/")[0], ScriptedModel(None)) for url in urls]


def seen(*sites):
    """Each request's URL and credentials."""
    return [
        (
            each.headers["Host"] + each.target,
            *((k.lower(), v) for k, v in each.headers.items() if k.lower() in CARRIERS),
        )
        for site in sites
        for each in site.requests
    ]


def assert_metered(caller, names):
    calls = [(each["provider"], each["status"], each["usage"]["output"]) for each in caller.events("llm.call")]
    assert calls == [(name, 200, OUTPUT_TOKENS) for name in names]


def test_each_provider_at_its_own_host(alice, internet):
    sites = models_at(internet, *DEFAULT_URLS)
    alice.output(EVERY_CALL, *EVERY_LLM, env=KEYS)
    assert seen(*sites) == [(url, each[3]) for url, each in zip(DEFAULT_URLS, PROVIDERS.values(), strict=True)]
    assert sites[2].requests[0].headers["Copilot-Integration-Id"] == "agentic-workflows"
    assert_metered(alice, PROVIDERS)


@pytest.mark.parametrize("given_by", ["flag", "variable", "flag, with no key"])
def test_each_provider_at_a_base_url_on_another_port(alice, internet, given_by):
    [site] = models_at(internet, "gateway.test")
    site.listen(8080, site.speak_http)
    has_key, base = "no key" not in given_by, "gateway.test:8080/team"
    urls = {name: f"http://{base}{'/openai/v1' if name == 'azure' else '/v1'}/" for name in PROVIDERS}
    urls |= dict.fromkeys(("gemini", "bedrock"), f"http://{base}")
    env = KEYS | {
        each[2]: urls[name] if given_by == "variable" else "http://a.test" for name, each in PROVIDERS.items()
    }
    env |= {} if has_key else {each[1]: "none" for each in PROVIDERS.values()}
    flags = EVERY_LLM if given_by == "variable" else [f"--llm={name}={url}" for name, url in urls.items()]
    alice.output(f"{EVERY_CALL} curl -s http://{base}", *flags, "--allow-domains=gateway.test:8080", env=env)
    assert seen(site) == [(base + each[0], each[3])[: 1 + has_key] for each in PROVIDERS.values()]
    assert_metered(alice, PROVIDERS)


TOKEN = ("authorization", f"token {KEY}")
GITHUBS = {"COPILOT_GITHUB_TOKEN": KEY, "COPILOT_PROVIDER_API_KEY": "dummy-byok-key-for-offline-mode"}
OWN = {"COPILOT_GITHUB_TOKEN": "ghp_not0for0others", "COPILOT_PROVIDER_API_KEY": KEY}
SERVER, OWN_URL, OWN_TYPE = "GITHUB_SERVER_URL", "COPILOT_PROVIDER_BASE_URL", "COPILOT_PROVIDER_TYPE"
THEIRS, OURS = "/v1/projects/theirs/locations/asia-east1", {"GOOGLE_CLOUD_PROJECT": "ours"}


# fmt: off
VARIANTS = [
    ("copilot", MESSAGES, GITHUBS, (f"api.githubcopilot.com{MESSAGES}", BEARER)),
    ("copilot", "/responses", GITHUBS | {SERVER: "https://a.ghe.com"}, ("copilot-api.a.ghe.com/responses", TOKEN)),
    ("copilot", "/v1/responses", GITHUBS | {SERVER: "https://git.test"},
        ("api.enterprise.githubcopilot.com/responses", TOKEN)),
    ("copilot", MESSAGES, GITHUBS | {"COPILOT_API_URL": "https://a.test/v1"}, (f"a.test{MESSAGES}", BEARER)),
    ("copilot", CHAT, OWN | {OWN_URL: "https://a.test/api/v1"}, (f"a.test/api{CHAT}", BEARER)),
    ("copilot", CHAT, GITHUBS | {OWN_URL: "https://a.test"}, (f"a.test{CHAT}",)),
    ("copilot", MESSAGES, OWN | {OWN_URL: "https://a.test", OWN_TYPE: "anthropic"},
        (f"a.test{MESSAGES}", ("x-api-key", KEY))),
    ("copilot", f"/openai{CHAT}", OWN | {OWN_URL: "https://a.test/openai/deployments/m", OWN_TYPE: "azure"},
        (f"a.test/openai{CHAT}", ("api-key", KEY))),
    ("vertex", THEIRS + VERTEX, {"GOOGLE_API_KEY": KEY},
        (f"aiplatform.googleapis.com/v1{VERTEX}", ("x-goog-api-key", KEY))),
    *(("vertex", THEIRS + model, OURS | {"GOOGLE_OAUTH_ACCESS_TOKEN": KEY, "GOOGLE_CLOUD_LOCATION": location},
        (f"{host}.googleapis.com/v1/projects/ours/locations/{location}{model}", BEARER))
        for location, host, model in [
            ("us-east5", "us-east5-aiplatform", "/publishers/anthropic/models/m@1:rawPredict"),
            ("eu", "aiplatform.eu.rep", VERTEX),
        ]),
    ("bedrock", CONVERSE, KEYS | {"AWS_REGION": "eusc-de-east-1"},
        (f"bedrock-runtime.eusc-de-east-1.amazonaws.eu{CONVERSE}", BEARER)),
]
# fmt: on


@pytest.mark.parametrize(("name", "path", "env", "expected"), VARIANTS)
def test_settings_choose_the_host_the_project_and_the_header(root, internet, name, path, env, expected):
    [site] = models_at(internet, expected[0])
    assert "Hello." in root.output(call(name, path), "--llm", name, env=env)
    assert seen(site) == [expected]


@pytest.mark.parametrize(("token", "host"), [(None, BEDROCK_HOST), ("made/up+session=", "gateway.test:8080")])
def test_bedrock_requests_are_signed(root, internet, token, host):
    model, keys = ScriptedModel(None), ("AKIDMADEUP", "made/up+secret", token)
    site = internet.site(host.partition(":")[0], lambda r: model(r) if is_signed(r, *keys) else Reply(status=403))
    site.listen(8080, site.speak_http)
    arn = f"arn%3Aaws%3Abedrock%3A{REGION}%3A123456789012%3Aapplication-inference-profile%2Fa1"
    paths = ["/model/a.m-v1:0/invoke", "/model/a.m-v1%3A0/converse-stream?limit=1", f"/model/{arn}/converse"]
    env = dict(zip(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"), keys, strict=True))
    flag = f"--llm=bedrock=http://{host}" if token else "--llm=bedrock"
    script = "".join(call("bedrock", path) for path in paths)
    root.output(f"({script}) >/dev/null", flag, env=PLACES | env | {"AWS_SESSION_TOKEN": token or ""})
    assert [request.target for request in site.requests] == paths
    assert_metered(root, ["bedrock"] * 3)
    assert not is_signed(site.requests[0], keys[0], "another", token)


def test_every_providers_hosts_are_closed_to_the_jail(root, internet):
    others = """eu.api.openai.com copilot-api.a.ghe.com us-east5-aiplatform.googleapis.com a.openai.azure.us
        aiplatform.eu.rep.googleapis.com aiplatform.mtls.googleapis.com a.services.ai.azure.com
        bedrock-mantle.us-east-1.api.aws bedrock-runtime.cn-north-1.amazonaws.com.cn""".split()
    control, *sites = models_at(internet, "storage.googleapis.com", *DEFAULT_URLS, *others)
    hosts = [site.name for site in (control, *sites)]
    root.run(f"curl -s https://{' https://'.join(hosts)}", "--allow-domains", ",".join(hosts))
    assert [site.name for site in (control, *sites) if site.connections] == [control.name]


@pytest.mark.parametrize(
    ("name", "env", "message"),
    [
        ("azure", {"AZURE_OPENAI_API_KEY": KEY}, "set AZURE_OPENAI_ENDPOINT"),
        ("azure", {"AZURE_CLIENT_ID": "a", "AZURE_TENANT_ID": "b"}, "id-token: write"),
        ("bedrock", KEYS | {"AWS_REGION": "a.test/"}, "AWS_REGION must be"),
        ("vertex", {"GOOGLE_OAUTH_ACCESS_TOKEN": KEY}, "needs GOOGLE_CLOUD_PROJECT"),
    ],
)
def test_a_missing_or_bad_setting_is_named(root, name, env, message):
    done = root.run("echo started", "--llm", name, env=env)
    assert (done.stdout, message in done.stderr, KEY in done.stderr) == ("", True, False), done.stderr


FEDERATED = ("anthropic", "azure", "vertex", "bedrock")
IDENTITIES = {
    **JOB,
    **PLACES,
    **OURS,
    "ANTHROPIC_FEDERATION_RULE_ID": "fdrl_1",
    "ANTHROPIC_ORGANIZATION_ID": "org-1",
    "ANTHROPIC_SERVICE_ACCOUNT_ID": "svac_1",
    "AZURE_CLIENT_ID": "client-1",
    "AZURE_TENANT_ID": "tenant-1",
    "GOOGLE_WORKLOAD_IDENTITY_PROVIDER": POOL,
    "AWS_ROLE_ARN": ROLE,
}


@contextmanager
def calling(caller, names, **env):
    """Gives a function that has a live jail call each provider once, and returns the replies."""
    script = f"echo ready; while read x; do ({''.join(map(call, names))}) | tr -d '\\r\\n'; echo; done"
    with caller.running(script, *(f"--llm={name}" for name in names), env=IDENTITIES | env) as client:

        def ask(at=0):
            time.sleep(max(0, at - (time.monotonic() - began)))
            print(file=client.stdin, flush=True)
            return client.stdout.readline()

        began = time.monotonic()
        yield ask


@pytest.mark.parametrize("name", FEDERATED)
def test_a_jobs_token_is_exchanged_and_no_token_is_seen(alice, internet, daemon, name):
    clouds = Clouds(internet)
    flags = ("--llm", name, "--env-all", "--transcripts", "--audit-dir", alice.top / "audit")
    done = alice.run(f"{call(name) * 2} env; cat ~/.*.json", *flags, env=IDENTITIES)
    assert (clouds.used, clouds.refusals, "X-Echo: [masked] [masked]" in done.stdout) == ([0, 0], 0, True), done.stderr
    assert not [secret for secret in clouds.secrets if secret in done.stdout + done.stderr]
    search = ["grep", "-rlF", "\n".join(clouds.secrets), alice.top / "audit", daemon.state / "runs"]
    assert subprocess.run(search, check=False).returncode == 1


@pytest.mark.parametrize("name", FEDERATED)
def test_a_failed_first_exchange_stops_the_run(root, internet, name):
    clouds = Clouds(internet)
    clouds.is_down = True
    done = root.run("echo started", "--llm", name, env=IDENTITIES)
    assert (done.returncode, done.stdout) == (125, "")
    assert f"cannot exchange the job's OIDC token for {name}" in done.stderr and "answered 400" in done.stderr
    assert "made.up-" not in done.stderr + str(root.events())


def test_tokens_are_renewed_in_time_and_outlast_a_failed_renewal(root, internet):
    clouds = Clouds(internet, seconds=4)
    with calling(root, FEDERATED, GOOGLE_SERVICE_ACCOUNT=ACCOUNT) as ask:
        assert ask().count("Hello.") == ask(at=3).count("Hello.") == 4
        assert clouds.used == list(range(8))
        clouds.is_down, renewed = True, time.monotonic()
        time.sleep(3)
        assert (ask().count("Hello."), clouds.used[8:], clouds.refusals) == (4, [4, 5, 6, 7], 4)
        time.sleep(max(0, renewed + 4 - time.monotonic()))
        replies = ask()
        assert (replies.count("HTTP/1.1 502"), "made.up-" in replies, len(clouds.used)) == (4, False, 12)
        clouds.is_down = False
        assert ask().count("Hello.") == 4


def test_failing_renewals_neither_unmask_the_token_nor_hold_up_other_calls(monkeypatch):
    monkeypatch.setattr(credentials, "RENEW_AT", 0)
    monkeypatch.setattr(credentials, "RETRY_SECONDS", 0)
    exchanges = []

    async def fetch(method, url, headers, body):
        await asyncio.sleep(0)
        if method == "GET":
            return 200, b'{"value": "github-token-%d"}' % len(exchanges)
        exchanges.append(url)
        return 503 if exchanges[1:] else 200, b'{"access_token": "still-in-use"}'

    async def renew():
        credential = credentials.Credential(Upstream("azure", "azure", "https://a.test", IDENTITIES), fetch)
        await credential.refresh()
        for _ in range(MAX_SECRETS):
            await asyncio.gather(credential.refresh(), credential.refresh())
        return credential.secrets.mask(b"still-in-use")

    assert (asyncio.run(renew()), len(exchanges)) == (b"[masked]", 1 + MAX_SECRETS)


def private(path, text):
    path.write_text(text)
    path.chmod(0o600)
    return path


@pytest.fixture(scope="module")
def operator(_internet):
    """A daemon with keys of its own, in a directory that jails can see."""
    directory = Path(tempfile.mkdtemp(dir=os.environ["LAB_PUBLIC"]))
    directory.chmod(0o755)
    settings = f"""
        providers:
          anthropic: {{key: {KEY}}}
          openai: {{key-file: {private(directory / "key", KEY)}, base-url: "https://gateway.test/v1"}}
          bedrock: {{key: {KEY}, variables: {{AWS_REGION: {REGION}}}}}
          azure:
            base-url: https://ours.openai.azure.com
            variables: {{AZURE_CLIENT_ID: client-1, AZURE_TENANT_ID: tenant-1}}
        prices:
          m: {{input: 0, output: 10000}}
    """
    private(directory / "control", "visible\n")
    config = {"SANDBOXD_CONFIG": str(private(directory / "config.yaml", settings))}
    daemon = Daemon(scratch() / "operators-daemon", _internet.trust_variables() | config)
    yield directory, {"SANDBOXD_SOCKET": str(daemon.socket)}
    assert daemon.stop() == ""
    shutil.rmtree(directory)


def test_the_operators_keys_serve_a_caller_who_cannot_steer_them(alice, internet, operator):
    alice.environment |= operator[1]
    names, urls = ("anthropic", "openai", "bedrock"), (DEFAULT_URLS[0], f"gateway.test{CHAT}", DEFAULT_URLS[-1])
    theirs, *sites = models_at(internet, "theirs.test", *urls)
    steering = {each[2]: "https://theirs.test" for each in PROVIDERS.values()} | {"AWS_REGION": "us-east-1"}
    flags = [*(f"--llm={name}" for name in names), "--dns-servers", theirs.address]  # where no resolver answers
    private(operator[0] / "key", f"{KEY}\n")
    assert KEY not in alice.output(f"{''.join(map(call, names))} env", *flags, env=steering)
    assert seen(*sites) == [(url, PROVIDERS[name][3]) for name, url in zip(names, urls, strict=True)]
    assert [each["credits"] for each in alice.events("llm.call")] == [OUTPUT_TOKENS] * 3

    done = alice.run(call("anthropic"), "--llm=anthropic=https://theirs.test")
    assert ("goes only to its own upstream" in done.stderr, theirs.connections) == (True, 0)
    alice.output(call("anthropic"), "--llm=anthropic=https://theirs.test", env={"ANTHROPIC_API_KEY": "alices-own"})
    assert seen(theirs) == [(f"theirs.test{MESSAGES}", ("x-api-key", "alices-own"))]


def test_the_operator_can_name_the_identity_for_a_jobs_token(alice, internet, operator):
    clouds = Clouds(internet)
    alice.output(call("azure"), "--llm=azure", env=operator[1] | JOB | {"AZURE_AUTHORITY_HOST": "theirs.test"})
    assert clouds.used == [0]


def test_not_even_root_can_show_a_jail_the_operators_files(root, operator):
    directory, env = operator
    done = root.run(f"cat {directory}/* /shown/*", "--mount", f"{directory}:/shown", "--mount", directory, env=env)
    assert done.stdout == "visible\n" * 2
    assert "overlaps sandboxd's own" in root.run("cat /key", "--mount", f"{directory}/key:/key", env=env).stderr


def test_a_daemon_does_not_start_with_a_bad_file(root):
    config = private(root.top / "config.yaml", f"providers:\n  openai: {KEY}\n")
    places = ("--socket", root.top / "api.sock", "--state-dir", root.top / "state")
    done = root.sandboxd("serve", "--config", config, *places)
    assert (done.returncode > 0, f"{config}:2: providers.openai: " in done.stderr) == (True, True), done.stderr


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("opneai: {}", "3: providers.opneai: not a provider"),
        (f"{KEY}: {{}}", "3: providers.NAME: not a provider"),
        (f"openai:\n    keyfile: {KEY}", "4: providers.openai.keyfile: unknown key; the nearest is key-file"),
        (f"openai: {{key:{KEY}}}", "3: providers.openai.NAME: unknown key"),
        (f"openai:\n    key: {KEY}\n    key: {KEY}", "5: this is not valid YAML"),
        (f"openai:\n    key: Bearer {KEY}", "4: providers.openai.key: must be 8 to"),
        (f"openai: {{key: {KEY}, key-file: /a}}", "3: providers.openai: give key or key-file"),
        (f"openai:\n    base-url: https://a:{KEY}@a.test", "4: providers.openai.base-url: a base URL is"),
        (f"openai:\n    variables:\n      PATH: {KEY}", "5: providers.openai.variables.PATH: not one of"),
        ("openai:\n    key-file: HERE/missing", "4: providers.openai.key-file: cannot read"),
        ("openai:\n    key-file: HERE", "4: providers.openai.key-file: HERE must be a regular file"),
        ("openai:\n    key-file: HERE/open", "4: providers.openai.key-file: HERE/open must be private to root"),
        ("openai:\n    key-file: HERE/empty", "4: providers.openai.key-file: the operator's key in HERE/empty must"),
        ("openai: {}\nprices:\n  a: {input: 1, output: 1}\n  b: {input: -1, output: 1}", "6: prices.b.input: "),
        (f"openai: {{key: {KEY}}}", "must be private to root"),
    ],
)
def test_a_fault_in_the_operators_file_has_its_line_and_never_the_key(tmp_path, entry, message):
    private(tmp_path / "empty", "\n")
    (tmp_path / "open").write_text(KEY)
    (config := tmp_path / "config").write_text(
        f"providers:\n  gemini: {{}}\n  {entry}\n".replace("HERE", str(tmp_path))
    )
    with pytest.raises(Refusal) as caught:
        read_operator(str(config))
    said = str(caught.value).replace(str(tmp_path), "HERE")
    assert said.startswith((f"HERE/config:{message}", f"HERE/config {message}")) and KEY[-12:] not in said, said
