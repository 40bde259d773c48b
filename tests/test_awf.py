"""The `awf` command: its table, its translation, and calls of it."""

import codecs
import json
import os
import re
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from lab.authority import Authority
from lab.models import ScriptedModel
from lab.places import CHECKOUT, SANDBOXD
from proxy.llm.providers import PROVIDERS
from sandboxd.awf import models, places
from sandboxd.awf.call import Call
from sandboxd.awf.manual import regenerated
from sandboxd.awf.settings import Settings
from sandboxd.awf.table import BY_FLAG, BY_KEY, INERT, REFUSED, SETTINGS, TRANSLATED
from sandboxd.awf.translation import translate
from sandboxd.errors import Refusal
from sandboxd.jail.protocol import MCP_PORT
from sandboxd.policy.model import Policy, convert
from tests.caller import KEY

AWF = Path(SANDBOXD).with_name("awf")
SHEET = CHECKOUT.parent / "shared/reference/awf-interface.md"

# AWF's flags and keys at commit f550957. Braces expand as in a shell.
FATES = {
    TRANSLATED: """
        --config -d --{allow,block}-domains --{allow,block}-domains-file --ruleset-file --dns-servers --upstream-proxy
        --topology-attach --allow-urls --enable-dlp --enable-host-access --allow-host-{ports,service-ports}
        --legacy-security --security-mode --difc-proxy-{host,ca-cert} -e --env --env-{all,file} --exclude-env -v --mount
        --container-workdir --tty --{memory,pids}-limit --agent-timeout --docker-host --openai-base-url-env
        --{openai,anthropic,copilot,gemini,vertex}-api-target --{openai,anthropic,gemini,vertex}-api-base-path
        --{openai,anthropic}-api-auth-header --max-{permission-denied,cache-misses} --enable-token-steering
        --rate-limit-{rpm,rph,bytes-pm} --no-rate-limit --{proxy-logs,audit,session-state}-dir --reflect
        -V --version -h --help
        network.{allowDomains,blockDomains,dnsServers,upstreamProxy,topologyAttach}
        security.{enableDlp,enableHostAccess,allowHostPorts,allowHostServicePorts,legacySecurity,securityMode}
        security.difcProxy.{host,caCert} environment.{envAll,excludeEnv,envFile} filesystem.allowWrite enclaves
        container.{mounts,containerWorkDir,tty,memoryLimit,pidsLimit,agentTimeout,dockerHost,runnerToolCachePath}
        apiProxy.targets.{openai,anthropic,copilot,gemini,vertex}.{host,basePath,authHeader}
        apiProxy.targets.openai.baseUrlEnv apiProxy.modelRouter.{baseUrl,providerType}
        apiProxy.max{AiCredits,Runs,Turns,CacheMisses,PermissionDenied}
        apiProxy.{enableTokenSteering,models,allowedModels,disallowedModels,providers,defaultAiCreditsPricing}
        apiProxy.auth.{type,provider,azureTenantId,azureClientId,azureCloud,awsRoleArn,awsRegion}
        apiProxy.auth.gcp{WorkloadIdentityProvider,ServiceAccount}
        apiProxy.auth.anthropic{FederationRuleId,OrganizationId,ServiceAccountId,WorkspaceId}
        rateLimiting.{requestsPerMinute,requestsPerHour,bytesPerMinute,enabled}
        logging.{proxyLogsDir,auditDir,sessionStateDir}
    """,
    INERT: """
        --{,no-}network-isolation --ssl-bump --work-dir -k --keep-containers -b --build-local --skip-pull --agent-image
        --image-{registry,tag} --docker-host-path-prefix --enable-api-proxy --anthropic-cache-tail-ttl
        --max-model-multiplier --log-level --diagnostic-logs
        $schema network.isolation security.sslBump logging.{logLevel,diagnosticLogs} platform.type
        container.{workDir,buildLocal,skipPull,agentImage,imageRegistry,imageTag,dockerHostPathPrefix,images}
        chroot.binariesSourcePath chroot.identity.{home,user,uid,gid} runner.{topology,sysrootImage}
        dind.{preStageDirs,workDir,stagingImage,stageEngineBinary}
        apiProxy.{enabled,anthropicCacheTailTtl,modelMultipliers,defaultModelMultiplier}
        apiProxy.{modelFallback,requestedModel,logging,diagnostics}
    """,
    REFUSED: """
        --dns-over-https --enable-dind --container-runtime --no-enable-api-proxy --max-model-multiplier-cap
        --cloud-hypervisor-{preview,binary,kernel,rootfs,supervisor,vcpus,memory-mib,api-timeout-ms}
        --cloud-hypervisor-{binary,virtiofsd,kernel,rootfs,supervisor}-sha256
        container.{enableDind,containerRuntime} cloudHypervisor apiProxy.max{EffectiveTokens,ModelMultiplierCap}
        apiProxy.targets.copilot.{extraHeaders,extraBodyFields,sessionId}
        apiProxy.auth.{oidcAudience,azureScope,gcpScope,anthropicTokenUrl,awsRoleSessionName}
        --anthropic-auto-cache apiProxy.anthropicAutoCache
    """,
}
OUR_OWN = {"--allow-addresses", "--allow-provider-tools", "--dry-run"}


def expanded(word):
    if not (braces := re.search(r"\{([^{}]*)\}", word)):
        return [word]
    return [name for each in braces[1].split(",") for name in expanded(word.replace(braces[0], each, 1))]


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


@pytest.fixture
def translated(tmp_path, monkeypatch):
    """A call, whose policy has passed the daemon's model."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(places, "GH_AW_DIRECTORY", str(tmp_path / "gh-aw"))

    def make(*flags, config=None, **variables):
        if config is not None:
            (tmp_path / "config").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        settings = Settings([*[f"--config={tmp_path}/config"] * (config is not None), *map(str, flags)])
        settings.complete(variables)
        translate(call := Call(settings, {"HOME": str(tmp_path / "home"), **variables}))
        convert(call.policy, Policy)
        return call

    return make


def awf(caller, *arguments, wait=True, **options):
    options = caller._options(options | {"env": {"TMPDIR": str(caller.top), **options.get("env", {})}})
    command = caller.as_self(AWF, *arguments)
    return subprocess.run(command, timeout=90, check=False, **options) if wait else subprocess.Popen(command, **options)


def output(caller, *arguments, **options):
    done = awf(caller, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def host_server():
    servers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps({"authorization": self.headers["Authorization"], "path": self.path}).encode()
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

    def start(tls=None):
        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server.server_port

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_every_flag_and_key_has_its_fate():
    listed = {name: fate for fate, words in FATES.items() for word in words.split() for name in expanded(word)}
    assert {name: each.fate for name, each in (BY_FLAG | BY_KEY).items() if name not in OUR_OWN} == listed


@pytest.mark.skipif(not SHEET.exists(), reason="the sheet of AWF's interface is not on this machine")
def test_the_list_has_all_of_the_sheet():
    text = SHEET.read_text().partition("## Flags")[2].partition("## Domains")[0].replace("[no-]", "{,no-}")
    flags = {name for word in re.findall(r"`(--?[a-zA-Z{][\w{},-]*)", text) for name in expanded(word)}
    words = set(re.findall(r"\b[a-z]+[A-Z]\w+", text)) - {"camelCase", "microVM"}
    assert len(flags) > 70 and flags <= BY_FLAG.keys()
    assert len(words) > 40 and words <= {part for key in BY_KEY for part in key.split(".")}


def _sample(setting):
    samples = {"switch": True, "count": 7, "number": 7, "commas": ["7"], "many": ["x"], "lists": {"a": ["b"]}}
    return samples.get(setting.kind, setting.kind.partition("|")[0])


def test_what_is_inert_changes_nothing_and_what_is_refused_says_why(translated):
    plain = translated()
    for setting in (each for each in SETTINGS if each.fate != TRANSLATED):
        value = _sample(setting)
        ways = [([flag, *[value] * (setting.kind != "switch")], None) for flag in setting.flags]
        for flags, config in ways + [([], nested(setting.key, value))] * bool(setting.key):
            if setting.fate == INERT:
                call = translated(*flags, config=config)
                assert (call.policy, call.environment) == (plain.policy, plain.environment)
                assert bool(call.warnings) == setting.warns
            else:
                with pytest.raises(Refusal, match=f"is refused: {re.escape(setting.note)}"):
                    translated(*flags, config=config)
    assert translated(config={"container": {"enableDind": False, "containerRuntime": "runc"}}).policy == plain.policy


def test_the_page_is_up_to_date():
    page = (CHECKOUT / "docs/awf.md").read_text()
    assert page == regenerated(page), "run: .venv/bin/python -m sandboxd.awf.manual docs/awf.md"


def test_limits_budgets_and_models(translated):
    config = {
        "network": {"dnsServers": ["192.0.2.1"], "upstreamProxy": "http://p.test:3128", "topologyAttach": ["mcp"]},
        "container": {"memoryLimit": "2g", "pidsLimit": 99, "agentTimeout": 30, "dockerHost": "tcp://d:1"},
        "rateLimiting": {"requestsPerHour": 5},
        "enclaves": [{"script": {}, "maxInvocations": 2, "repos": [{"repo": "a/b", "sensitivity": "internal"}]}],
        "apiProxy": {"maxRuns": 3, "maxAiCredits": 2.5, "maxCacheMisses": 4, "maxPermissionDenied": 6}
        | {"enableTokenSteering": True, "allowedModels": ["a*"], "disallowedModels": ["b*"]}
        | {"models": {"big": ["anthropic/*opus*", "small"], "plan": ["big?effort=high"], "": ["big"], "none": []}},
    }
    call = translated("--agent-timeout=1.5", config=config)
    wanted = {"memory": "2g", "pids": 99, "timeout": "1.5m", "max-turns": 3, "max-ai-credits": 2.5}
    wanted |= {"max-cache-misses": 4, "max-permission-denied": 6, "budget-warnings": True}
    wanted |= {"rate-limit-rpm": 600, "rate-limit-rph": 5, "rate-limit-bytes-pm": 50 << 20}
    aliases = ["big=anthropic/*opus*,small", "plan=big?effort=high"]
    wanted["models"] = {"allowed": ["a*"], "blocked": ["b*"], "aliases": aliases}
    assert {key: call.policy[key] for key in wanted} == wanted
    network = call.policy["network"]
    assert (network["dns-servers"], network["containers"]) == (["192.0.2.1"], ["mcp"])
    assert (network["upstream-proxy"], call.environment["DOCKER_HOST"]) == ("http://p.test:3128", "tcp://d:1")
    assert call.policy["enclaves"][0]["max-invocations"] == 2
    assert "rate-limit-rph" not in translated("--no-rate-limit", config=config).policy


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: text.encode("utf-8-sig"), lambda text: text.encode("utf-16")]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_alike_however_they_were_saved(translated, tmp_path, encode, newline):
    def saved(name, text):
        (tmp_path / name).write_bytes(encode(text.replace("\n", newline)))
        return tmp_path / name

    rules = "version: 1\nrules:\n  - domain: d.test\n  - {domain: e.test, subdomains: false}\n"
    texts = {
        "allow-domains-file": "B.test, .c.test/ # and, not.test\n\n# none\n",
        "block-domains-file": "https://x.b.test\n",
        "ruleset-file": rules,
        "env-file": '# no\nONE="a=b"\n\nTWO=\n',
    }
    flags = [f"--{name}={saved(name, text)}" for name, text in texts.items()]
    for config in ('{"network":\n{"allowDomains": ["a.test"]}}\n', "network:\n  allowDomains: [a.test]\n\nlogging:\n"):
        policy = translated(*flags, config=saved("c", config).read_bytes()).policy
        assert policy["network"] == {
            "allowed": ["a.test", "b.test", "c.test", "d.test", "=e.test"],
            "blocked": ["x.b.test"],
        }
        assert policy["env"][:2] == ['ONE="a=b"', "TWO="]


@pytest.mark.parametrize(
    ("flags", "ports"),
    [
        ("-d host.docker.internal,127.0.0.1,::1", None),
        ("-d localhost:3000", [3000]),
        ("-d localhost", [80, 443, 3000, 3001, 4000, 4200, 5000, 5173, 8000, 8080, 8081, 8888, 9000, 9090]),
        ("-d http://localhost --allow-host-ports 81", [80, 443, 81]),
        ("--enable-host-access --allow-host-ports 80,8000-8010", [80, 443, "8000-8010"]),
        ("--allow-host-service-ports 5432", None),
        ("--allow-host-service-ports 5432 --security-mode compat", [80, 443, 5432]),
    ],
)
def test_which_ports_of_the_host_open(translated, flags, ports):
    network = translated(*flags.split()).policy["network"]
    assert (network.get("host-gateway-ports"), network["allowed"]) == (ports, [])


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ("--allow-domain a", None, "unknown option --allow-domain; the nearest is --allow-domains"),
        ("-d", None, "-d needs a value"),
        ("--tty=1", None, "takes no value"),
        ("-d *", None, "nearly every host"),
        ("-d *.*.com", None, "nearly every host"),
        ("--pids-limit nan", None, "--pids-limit: expected a whole number"),
        ("--allow-host-ports 81", None, "needs --enable-host-access"),
        ("--enable-host-access --allow-host-ports 5000-6000", None, "port 5432 is that of a database"),
        ("--enable-host-access --allow-host-ports 9-1", None, "not a port"),
        ("-v /a", None, "is not SRC:DST"),
        ("-v /a:/b:ro -v /c:/host/b:ro", None, "/b is mounted in two ways"),
        ("-v /var/run/docker.sock:/s:ro", None, "Docker socket"),
        ("-v /run:/r", None, "Docker socket"),
        ("--ruleset-file /dev/null", None, "version: 1"),
        ("--env-file /dev/zero", None, "at most 4 MiB"),
        ("--openai-base-url-env UNSET", None, "UNSET is not set"),
        ("", {"network": {"allowDomain": []}}, "unknown key network.allowDomain; the nearest is network.allowDomains"),
        ("", {"network": []}, "network must be a mapping"),
        ("", {"container": {"tty": "false"}}, "container.tty: expected true or false"),
        ("", {"apiProxy": {"maxRuns": 10**400}}, "expected a whole number"),
        ("", b"network: [", "config:1: this is not valid YAML"),
        ("", b"- " * 1000, "nests too deeply"),
        ("", codecs.BOM_UTF8 + b"\xff", "is not text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(translated, flags, config, cause):
    with pytest.raises(Refusal, match=re.escape(cause)):
        translated(*flags.split(), config=config)


def test_a_provider_is_on_for_each_key(translated):
    for provider, (variable, host) in models.URLS.items():
        known = PROVIDERS[provider]
        assert (variable, known.usual_key) == (known.url_variable, models.KEYS[provider][0])
        assert host in known.default_url({})
        for name in models.KEYS[provider]:
            call = translated(**{name: KEY})
            assert (call.policy["llm"], call.environment[known.usual_key]) == ([provider], KEY)
    assert translated(OPENAI_API_KEY=" ", COPILOT_PROVIDER_API_KEY=models.NOT_A_KEY).policy["llm"] == []
    call = translated(ANTHROPIC_API_KEY=KEY, ANTHROPIC_BASE_URL="http://api-proxy:10001")
    assert "ANTHROPIC_BASE_URL" not in call.environment
    auth = {"type": "github-oidc", "provider": "aws", "awsRoleArn": "arn"}
    call = translated(config=nested("apiProxy.auth", auth), AWF_AUTH_AWS_REGION="eu-west-1")
    assert (call.policy["llm"], call.environment["AWS_ROLE_ARN"], call.environment["AWS_REGION"]) == (
        ["bedrock"],
        "arn",
        "eu-west-1",
    )


def test_a_price_is_refused_if_the_cap_would_not_hold_at_it(translated):
    def sonnet(price):
        return nested("providers.anthropic.models", {"claude-sonnet-4-5": {"cost": {"input": price}}})

    def fallback(price):
        return {"defaultAiCreditsPricing": {"input": 0, "output": price}}

    for priced, same, higher in ((sonnet, "3e-06", "4e-06"), (fallback, 150, 151)):
        assert "met sooner" in translated(config={"apiProxy": priced(same) | {"maxAiCredits": 9}}).warnings[0]
        assert "does nothing" in translated(config={"apiProxy": priced(higher)}).warnings[0]
        for price, cause in ((higher, "no cap would hold"), ([1], "not prices")):
            with pytest.raises(Refusal, match=cause):
                translated(config={"apiProxy": priced(price) | {"maxAiCredits": 9}})


def test_a_compiled_steps_agent_is_led_to_its_enclaves(translated, tmp_path):
    config = {"enclaves": [{"script": {}, "repos": [{"repo": "a/b", "sensitivity": "internal"}]}]}
    (mine := tmp_path / "mcp.json").write_text(text := '"http://mcpg:8080/mcp/awf-enclave", "http://mcpg:8080/mcp/b"')
    with pytest.raises(Refusal, match="the agent would not find them"):
        translated(config=config, AWF_ENCLAVE_MCP_GATEWAY_ENDPOINT="set")
    call = translated(config=config, AWF_ENCLAVE_MCP_GATEWAY_ENDPOINT="set", GH_AW_MCP_CONFIG=str(mine))
    [(copy, at, mode)] = (mount.split(":") for mount in call.policy["mount"])
    assert Path(copy).read_text() == f'"http://127.0.0.1:{MCP_PORT}/mcp/enclave", "http://mcpg:8080/mcp/b"'
    assert (at, mode, mine.read_text()) == (str(mine), "ro", text)


def test_a_compiled_step_finds_what_earlier_ones_left(translated, tmp_path):
    for directory in ("gh-aw/mcp-logs", "home/.copilot"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "home/.copilot/config.json").touch()
    assert translated().policy["mount"] == [] and "hide" not in translated().policy
    policy = translated(GH_AW_PROMPT="p").policy
    wanted = {"gh-aw": "rw", "home/.copilot": "copy", "home/.copilot/session-state": "rw"}
    assert policy["mount"] == [f"{tmp_path}/{name}:{tmp_path}/{name}:{mode}" for name, mode in wanted.items()]
    assert sorted(policy["hide"]) == [f"{tmp_path}/gh-aw/mcp-logs", f"{tmp_path}/home/.copilot/config.json"]
    os.chown(tmp_path / "gh-aw", 41999, 41999)
    assert len(translated(GH_AW_PROMPT="p").policy["mount"]) == 2


def test_a_usual_call_loads_little():
    code = (
        "import sys, sandboxd.awf.run; print({'click', 'msgspec', 'typing', 'ruamel', 'tempfile'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_one_word_is_shell_text_and_several_are_arguments(alice):
    assert output(alice, "--", "echo $((1 + 1)) | cat; pwd; cat", input="unread") == f"2\n{alice.home}\n"
    assert output(alice, "-kb", "--", "printf", "[%s]", "$HOME", "a  'b", "") == "[$HOME][a  'b][]"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--", "printf half >&2; exit 125"], 125, "half\n"),
        (["--agent-timeout=0.002", "--", "sleep", "60"], 124, "--agent-timeout"),
        (["--memory-limit=lots", "--", "true"], 1, "--memory-limit: 'lots' is not a size"),
        (["-d", "a..test", "--", "true"], 1, "sandboxd: -d: "),
        (["--container-runtime", "gvisor", "--", "true"], 1, "shares this machine's kernel"),
        ([], 1, "there is no command"),
    ],
)
def test_exit_statuses(alice, arguments, status, cause):
    done = awf(alice, *arguments)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (status, f"Process exiting with code: {status}")
    assert cause in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_whatever_the_command_makes_of_it(alice, number):
    script = "trap '' INT; trap 'exit 0' TERM; echo ready; sleep 60 & wait"
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with awf(alice, "--", script, wait=False, **restore) as client:
        assert client.stdout.readline() == "ready\n"
        client.send_signal(number)
        assert client.communicate(timeout=50)[1].endswith(f"code: {128 + number}\n")
    assert client.returncode == 128 + number


def test_domains_come_by_stdin_and_a_flag_replaces_its_key(alice, internet):
    sites = [internet.site(name) for name in ("api-1.a.test", "b.test", "c.test", "python.test")]
    config = "network:\n  allowDomains: [c.test]\n  blockDomains: [python.test]\n"
    urls = "https://api-1.a.test https://b.test http://b.test https://c.test https://python.test"
    script = f"for url in {urls}; do curl -sf $url || echo no; done"
    said = output(alice, "--config", "-", "-d", "api-*.a.test, https://b.test/,python.test", "--", script, input=config)
    assert said == "hello from api-1.a.test\nhello from b.test\nno\nno\nno\n"
    assert [len(site.requests) for site in sites] == [1, 1, 0, 0]


@pytest.mark.heavy
def test_url_rules_and_the_search_for_credentials(alice, internet):
    sites = [internet.site(name) for name in ("a.test", "b.test")]
    script = "for url in {}; do curl -sf https://$url || echo no; done"
    rules = ("-d", "a.test,b.test", "--ssl-bump", "--allow-urls", "https://a.test/docs/*")
    assert output(alice, *rules, "--", script.format("a.test/docs/1 a.test/x b.test")) == "hello from a.test\nno\nno\n"
    token = "ghp_" + "aB3dE6gH9" * 4
    said = output(alice, "-d", "b.test", "--enable-dlp", "--", script.format(f"b.test/plain b.test/{token}"))
    assert said == "hello from b.test\nno\n"
    assert [request.target for site in sites for request in site.requests] == ["/docs/1", "/plain"]


def test_the_workspace_is_live_and_mounts_are_as_in_awf(alice):
    alice.on_host("mkdir ../shown ../shared sub; echo seen > ../shown/file")
    mounts = [f"{alice.top}/shown:/data:ro", f"{alice.top}/shown:/host/data:ro", "$TOP/shared:/host/out"]
    flags = [*(f"--mount={each}" for each in mounts), f"-v{alice.workspace}:{alice.workspace}:rw"]
    script = "cat /data/file | tee here /out/there >/dev/null; touch /data/new ~/new; echo ready; sleep 60"
    options = {"env": {"GITHUB_WORKSPACE": str(alice.workspace), "TOP": str(alice.top)}, "cwd": "/"}
    with awf(
        alice, *flags, f"--container-workdir={alice.workspace}/sub", "--", script, wait=False, **options
    ) as client:
        assert client.stdout.readline() == "ready\n", client.stderr.read()
        assert alice.on_host("cat sub/here ../shared/there; ls ../shown; ls ~") == "seen\nseen\nfile\n"
        client.terminate()


def test_allow_write_leaves_the_rest_read_only(alice):
    alice.on_host("mkdir out; echo seen > file")
    config = {
        "filesystem": {"allowWrite": [f"{alice.workspace}/out"]},
        "container": {"containerWorkDir": str(alice.workspace)},
    }
    output(alice, "--config=-", "--", "cp file out/; ! touch new && ! rm file", input=json.dumps(config))
    assert alice.on_host("find . -type f | sort") == "./file\n./out/file\n"
    assert not [path for path in alice.top.glob("awf-*") if not path.name.startswith("awf-audit-")]


def test_a_home_is_not_shared_as_the_workspace(alice):
    alice.on_host("echo mine > ~/private")
    done = awf(alice, "--", "cat private; echo ran", cwd=alice.home)
    assert (done.returncode, done.stdout, "is not shared" in done.stderr) == (0, "ran\n", True)


def test_variables(alice):
    alice.on_host("printf 'FILED=file\nBOTH=file\nALL=file\nHTTPS_PROXY=file\n' > ../env; echo /opt/added > ../path")
    callers = {
        "BOTH": "host",
        "ALL": "host",
        "DROPPED": "x",
        "GITHUB_TOKEN": "made-up-token",
        "MY_SECRET": "made-up-too",
    }
    callers |= {"RUNNER_TEMP": f"{alice.top}/_t", "GITHUB_PATH": f"{alice.top}/path", "OTEL_SERVICE_NAME": "s"}
    callers |= {"OTEL_EXPORTER_OTLP_HEADERS": "x=y", "GITHUB_SERVER_URL": "https://a.ghe.test", "S2STOKENS": "true"}
    flags = ["--env-file=../env", "-eALL=flag", "-e", "GITHUB_TOKEN=given", "--exclude-env", "DROPPED"]

    def inside(*more):
        said = output(alice, *flags, *more, "--", "env; [ ! -t 1 ] || echo TERMINAL=yes", env=callers)
        return dict(line.split("=", 1) for line in said.splitlines())

    few, every = inside(), inside("--env-all", "--tty")
    for each in (few, every):
        assert each.keys().isdisjoint(["DROPPED", "GITHUB_TOKEN", "MY_SECRET", "OTEL_EXPORTER_OTLP_HEADERS"])
        assert [each[name] for name in ("FILED", "ALL", "OTEL_SERVICE_NAME", "GH_HOST")] == [
            "file",
            "flag",
            "s",
            "a.ghe.test",
        ]
        assert each["PATH"].startswith("/opt/added:")
        host, port = each["HTTPS_PROXY"].removeprefix("http://").split(":")
        assert f"-Dhttps.proxyHost={host} -Dhttps.proxyPort={port} " in each["JAVA_TOOL_OPTIONS"]
    names = ("BOTH", "RUNNER_TEMP", "S2STOKENS", "NO_COLOR", "FORCE_COLOR", "TERMINAL")
    assert [*map(few.get, names)] == ["file", None, None, "1", None, None]
    assert [*map(every.get, names)] == ["host", callers["RUNNER_TEMP"], "true", None, "1", "yes"]


def test_a_target_gets_the_key_and_the_jail_does_not(alice, internet):
    gateway = internet.site("gateway.test", ScriptedModel(KEY))
    target = {"host": "gateway.test", "basePath": "/team/", "authHeader": "api-key"}
    config = {"apiProxy": {"maxRuns": 1, "targets": {"anthropic": target}}, "logging": {"proxyLogsDir": "logs"}}
    script = 'env; for _ in 1 2; do curl -s $ANTHROPIC_BASE_URL/v1/messages -d \'{"model": "m"}\'; done'
    flags = ("--config=-", "--env-all", "--exclude-env=ANTHROPIC_API_KEY")
    done = awf(alice, *flags, "--", script, input=json.dumps(config), env={"ANTHROPIC_API_KEY": KEY})
    [request] = gateway.requests
    assert (request.target, request.headers["api-key"], KEY in done.stdout) == ("/team/v1/messages", KEY, False)
    assert "raise it with apiProxy.maxRuns" in done.stderr
    assert len((alice.workspace / "logs/api-proxy-logs/token-usage.jsonl").read_text().splitlines()) == 1


def test_reflect_runs_no_command(alice):
    assert "endpoints" in json.loads(output(alice, "--reflect"))


def test_the_hosts_ports_open_only_when_asked(alice, host_server):
    port = host_server()
    script = f"curl -sf http://host.docker.internal:{port}/x || echo no"
    assert '"/x"' in output(alice, "-d", "localhost", f"--allow-host-ports={port}", "--", script)
    done = awf(alice, "-d", "host.docker.internal", "--", script)
    assert (done.stdout, f"--enable-host-access --allow-host-ports {port}" in done.stderr) == ("no\n", True)


@pytest.mark.heavy
def test_gh_goes_to_its_proxy_with_no_token(alice, host_server, public):
    port = host_server((authority := Authority(public)).server_context("localhost"))
    flags = [f"--difc-proxy-host=awmg-cli-proxy:{port}", "--env-all", "--", "gh api user"]
    said = output(alice, f"--difc-proxy-ca-cert={authority.file}", *flags, env={"GH_TOKEN": "made-up-token"})
    assert json.loads(said) == {"authorization": None, "path": "/api/v3/user"}
    assert "certificate" in awf(alice, *flags).stderr
