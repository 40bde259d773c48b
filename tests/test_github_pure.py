"""`tools.github` as a policy, and the cleaning of people's text."""

import time

import msgspec
import pytest

from lab.github_data import TOKEN
from proxy.mcp.github.prose import MAX_PARSED_CHARACTERS, clean
from proxy.mcp.github.rules import GitHubRules
from sandboxd.errors import Refusal
from sandboxd.policy.github import GitHubTools, set_up
from sandboxd.policy.model import convert

ENGLAND = "\U0001f3f4\U000e0067\U000e0062\U000e0065\U000e006e\U000e0067\U000e007f"


def setup(settings, has_binary=True, **environment):
    return set_up(convert(settings, GitHubTools), environment, TOKEN, "placeholder", has_binary)


def test_each_mode_only_reads_and_keeps_the_token_from_the_agent():
    local, container = setup({"toolsets": "default, actions"}), setup({"version": "v9"}, has_binary=False)
    remote, proxied = setup({"mode": "remote"}), setup({"mode": "gh-proxy"})
    assert "--read-only" in local.server["args"] and container.server["env"]["GITHUB_READ_ONLY"] == "1"
    assert local.server["env"]["GITHUB_TOOLSETS"] == "context,repos,issues,pull_requests,actions"
    assert container.server["container"].endswith(":v9")
    assert container.server["network"]["allowed"] == ["=api.github.com", "=raw.githubusercontent.com"]
    assert remote.server["headers"]["X-MCP-Readonly"] == "true" and proxied.server is None
    for each in (local, container, remote, proxied):
        assert TOKEN not in repr((each.rules, each.variables, each.home_files))
        assert msgspec.json.decode(msgspec.json.encode(each.rules), type=GitHubRules) == each.rules


@pytest.mark.parametrize(
    ("environment", "graphql"),
    [
        ({"GITHUB_SERVER_URL": "https://git.example.test/"}, "https://git.example.test/api/graphql"),
        ({"GITHUB_API_URL": "https://git.example.test/api/v3"}, "https://git.example.test/api/graphql"),
        ({"GITHUB_SERVER_URL": "https://acme.ghe.com"}, "https://api.acme.ghe.com/graphql"),
        ({"GITHUB_API_URL": "https://api.acme.ghe.com"}, "https://api.acme.ghe.com/graphql"),
        ({"GITHUB_API_URL": "https://mirror.example.test"}, "https://mirror.example.test/graphql"),
    ],
)
def test_an_enterprises_token_goes_to_no_other_server(environment, graphql):
    local = setup({}, **environment)
    assert local.rules.graphql_url == graphql and "github.com" not in repr(local)
    with pytest.raises(Refusal, match="url"):
        setup({"mode": "remote"}, **environment)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"read-only": False}, "safe-outputs"),
        ({"github-app": {"app-id": 1}}, "github-token"),
        ({"allowed-repos": "acme"}, "OWNER/NAME"),
        ({"allowed-repos": []}, "one or more"),
        ({"repos": ["public", "acme/app"]}, "one or more"),
        ({"blocked-users": "${{ vars.BLOCKED }}"}, "login"),
        ({"lockdown": True, "min-integrity": "none"}, "one of them"),
        ({"url": "https://mcp.example.test"}, "mode: remote"),
        ({"mode": "gh-proxy", "allowed": ["issue_read"]}, "gh-proxy"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(settings, advice):
    with pytest.raises(Refusal, match=advice):
        setup(settings)


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("a<!-- x -->b<!-->c", "abc"),
        ("a\r\n<!-- x\r\n\r\n```\r\ny\r\n```\r\n-->\r\nb", "a\r\n\r\nb"),
        ("a\n\n<!-- never closed\n\nx", "a\n\n"),
        ("> - a <!-- x\n>   y --> b", "> - a  b"),
        ("\\`<!-- x -->`", "\\``"),
        ('a <b title="`"><!-- x -->`', 'a <b title="`">`'),
        ("`a | <!-- x --> | b`", "`a |  | b`"),
        ("<div>\n```\n<!-- x -->\n```", "<div>\n```\n\n```"),
        ("\u200b```\na <!-- x -->", "```\na "),
        ("a\u200b\u202e\u2066\ufeff\x1b\U000e0041b\u200d", "ab"),
        ("\U0001f600\ufe0f\ufe01\U000e0100\U000e0101", "\U0001f600\ufe0f"),
        ("\U0001f3f4\U000e0068\U000e0069\U000e007f", "\U0001f3f4"),
    ],
)
def test_what_a_reader_did_not_see_is_removed(text, cleaned):
    assert clean(text) == cleaned


@pytest.mark.parametrize(
    "text",
    [
        "```html\n<!-- code -->\n```\n\n    <!-- code -->\n\n- ~~~\n  <!-- code -->\n  ~~~",
        "Write `<!-- this -->` or ``<!-- ` -->``, or just <!-- alone",
        f"\U0001f468\u200d\U0001f469\u200d\U0001f467 \u2764\ufe0f\u200d\U0001f525 1\ufe0f\u20e3 {ENGLAND}",
        "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645 \u0915\u094d\u200d\u0937 \u845b\U000e0100 \u05d0\u200f",
    ],
)
def test_code_emoji_and_scripts_are_kept(text):
    assert clean(text) == text


@pytest.mark.parametrize(
    "piece", ["<!--", "a<!--", "`a``", "<a ", "> ", "- ", "[a]: \n", "a\n", "`|", "\u200d", "> a\nb\n"]
)
def test_hostile_text_takes_little_time(piece):
    started = time.process_time()
    clean(piece * (MAX_PARSED_CHARACTERS // len(piece) - 4) + "<!--")
    clean(piece * MAX_PARSED_CHARACTERS + "<!--")
    assert time.process_time() - started < 3
