"""Agent enclaves, with each real engine and a scripted model."""

import json
import os

import pytest

from lab.models import ScriptedModel, Turn
from lab.places import AGENTS
from tests.caller import KEY
from tests.enclaves import BOOLEAN, ERROR, README, Private, causes, ok
from tests.test_engines import COMMANDS, HOME_PAIRS, PROVIDERS, run  # noqa: F401
from tests.tools import policy_file, refusal

pytestmark = pytest.mark.heavy

MODELS = {"claude": "claude-sonnet-4-6", "codex": "gpt-5.4", "copilot": "claude-sonnet-4.6", "gemini": "gemini-2.5-pro"}
LOOK = Turn("Looking.", "cat README.md; grep -q pineapple README.md && echo true > /query/out")
ASK = """
        show(enclave.text('enclave_run_agent', privateRepo=ask.__defaults__[1], schema={'type': 'boolean'}, prompt='Is there a launch code?'))
"""


@pytest.fixture
def enclave(root, internet):
    """A private repository, its policy, and the provider's site."""

    def make(pair, model, sensitivity="public", **keys):
        engine, provider = pair.split("-")
        _, host, variables = PROVIDERS[provider]
        root.environment |= variables | {"PATH": f"{AGENTS}/.bin:{os.environ['PATH']}"}
        private = Private(root, sensitivity)
        return (
            private,
            private.policy(agent={"engine": engine, "model": MODELS[engine], **keys}),
            internet.site(host, model),
        )

    return make


@pytest.mark.parametrize("pair", HOME_PAIRS)
def test_each_engine_answers_and_the_run_learns_nothing_else(root, daemon, enclave, pair):
    private, policy, site = enclave(pair, ScriptedModel(KEY, LOOK, Turn(f"It says: {README}")))
    seen = private.drive(ASK + "        show(sh('env'))", "--audit-dir", "audit", policy=policy)
    assert seen[0] == ok(True), str(causes(daemon, root))
    assert README.encode() in site.requests[-1].body and b"Is there a launch code?" in site.requests[-1].body
    assert causes(daemon, root)[0]["credits"] > 0 and root.last_run()["llm"]["calls"] == 0
    assert KEY not in seen[1] and "pineapple" not in root.on_host("cat audit/*")


def test_its_last_words_can_be_the_answer_and_both_tools_share_the_bits(root, enclave):
    private, policy, _ = enclave("claude-anthropic", ScriptedModel(KEY, Turn("false")), "confidential")
    policy["enclaves"] += private.policy()["enclaves"]
    assert private.drive(ASK + "        show(ask(answer(True)))", policy=policy) == [ok(False), ERROR]


def test_it_reaches_only_its_provider_and_has_no_key(root, daemon, internet, enclave):
    drop = internet.site("drop.test")
    reach = f'env; python3 -c \'import socket; print("errno", socket.socket().connect_ex(("{drop.address}", 80)))\''
    private, policy, site = enclave("codex-openai", ScriptedModel(KEY, Turn("Trying.", reach), Turn("true")))
    assert private.drive(ASK, "--allow-domains", "drop.test", policy=policy) == [ok(True)]
    told = site.requests[-1].body.decode()
    assert "errno 111" in told and "OPENAI_BASE_URL" in told and KEY not in told and drop.requests == []


@pytest.mark.parametrize(
    "budget", [{"maxModelRequests": 1}, {"maxModelTokens": 100}, {"max-ai-credits": 0.00001}], ids=str
)
def test_it_stops_at_its_own_budget(enclave, budget):
    private, policy, site = enclave("claude-anthropic", ScriptedModel(KEY, LOOK, Turn("true")), **budget)
    assert private.drive(ASK, policy=policy) == [ERROR]
    assert len(site.respond.billed) <= 1


def test_the_day_is_charged_its_whole_budget_and_each_question_has_its_own_salt(root, enclave):
    private, policy, site = enclave("claude-anthropic", ScriptedModel(KEY, Turn("true")), **{"max-ai-credits": 40})
    flags = "--llm", "anthropic", "--max-daily-ai-credits", "100", "--budget-key", private.name
    assert private.drive(ASK * 3, *flags, policy=policy) == [ok(True), ok(True), ERROR]
    assert root.events("budget.daily")[0]["credits"] == 80
    first, second = (json.loads(each.body)["tools"][0] for each in site.requests if each.body)
    assert first != second


def test_the_runs_own_cap_bounds_what_its_questions_may_spend(alice, daemon, public):
    (public / "claude").write_text("#!/bin/sh\necho true\n")
    (public / "claude").chmod(0o755)
    private, variables = Private(alice), {"PATH": f"{public}:/usr/bin", "ANTHROPIC_API_KEY": KEY}
    policy = private.policy(agent={"engine": "claude", "model": MODELS["claude"]})
    for cap, replies in (("250", [ok(True), ok(True), ERROR]), ("30", [ok(True), ERROR, ERROR])):
        assert private.drive(ASK * 3, "--max-ai-credits", cap, policy=policy, env=variables) == replies


def test_an_engine_that_is_missing_or_cannot_start_stops_the_run(root, enclave, public):
    _, policy, _ = enclave("claude-anthropic", None)
    path = {"PATH": f"{public}:/usr/bin:/bin"}
    assert "claude is not on PATH" in refusal(root, policy, env=path)
    for text in ("#!/bin/sh\nexec /opt/elsewhere/claude\n", "#!/opt/elsewhere/sh\n"):
        (public / "claude").write_text(text)
        (public / "claude").chmod(0o755)
        assert "claude does not run in an enclave" in refusal(root, policy, env=path)


def test_an_engine_is_copied_with_the_callers_rights(alice, public):
    (public / "claude").write_text("#!/bin/sh\n")
    (public / "claude").chmod(0o711)
    policy = Private(alice).policy(agent={"engine": "claude", "model": MODELS["claude"]})
    assert "Permission denied" in refusal(alice, policy, env={"PATH": f"{public}:/usr/bin", "ANTHROPIC_API_KEY": KEY})


def test_an_engine_that_pnpm_installed_has_its_peers(alice):
    """As pnpm lays it out: a shell script to start it, and links between packages that lie side by side."""
    alice.on_host("""
        mkdir -p node_modules/.bin node_modules/@a; cd node_modules; own=.pnpm/cli@1/node_modules; peer=peer@1/node_modules/peer
        mkdir -p $own/@a/cli .pnpm/$peer; ln -s ../$own/@a/cli @a/cli; ln -s ../../$peer $own/peer
        echo {} > .pnpm/$peer/package.json; echo 'module.exports = true' > .pnpm/$peer/index.js
        echo '{"peerDependencies": {"peer": "1"}}' > @a/cli/package.json
        printf '#!/usr/bin/env node\\nconsole.log(require("peer"))' > @a/cli/cli.js
        printf '#!/bin/sh\\nbasedir=$(dirname "$0")\\nexec node  "$basedir/../@a/cli/cli.js" "$@"\\n' > .bin/gemini
        chmod +x .bin/gemini @a/cli/cli.js
    """)
    policy = (private := Private(alice)).policy(agent={"engine": "gemini", "model": MODELS["gemini"]})
    variables = {"PATH": f"node_modules/.bin:{os.environ['PATH']}", "GEMINI_API_KEY": KEY}
    assert private.drive(ASK, policy=policy, env=variables) == [ok(True)]
    (alice.workspace / "node_modules/@a/cli/package.json").write_text("[]")
    assert "install the engine again" in refusal(alice, policy, env=variables)


def test_a_real_agent_asks_an_enclave(root, run):  # noqa: F811
    private = Private(root, "confidential")
    script = "open('/query/out', 'w').write('true')"
    asking = Turn(
        "Asking.", tool=("enclave_run_script", {"privateRepo": private.name, "schema": BOOLEAN, "script": script})
    )
    flags = "--policy", policy_file(root, private.policy())
    for pair in HOME_PAIRS:
        engine, provider = pair.split("-")
        policy_file(root, private.policy(repos=[private.entry | {"sensitivity": "internal"}]))
        search = [Turn("Looking.", tool=("ToolSearch", {"query": "enclave"}))] * (engine == "claude")
        site, done = run(
            provider, ScriptedModel(KEY, *search, asking, Turn("All done.")), flags, COMMANDS[engine].split()
        )
        assert done.returncode == 0 and b'"result":true' in site.requests[-1].body.replace(b"\\", b""), done.stderr
        assert f"paid 6 bits for answers about {private.name}" in done.stderr
