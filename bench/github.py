"""Reads of a stand-in GitHub through the gateway, filtered and recorded, against the same reads made directly."""

import json
import shutil
from collections.abc import Iterator
from contextlib import closing

from bench.figures import Row, in_turns
from bench.inspection import TIMED
from bench.outputs import report
from bench.setting import Setting
from lab import github_mcp
from lab.github import API, GitHub
from lab.github_data import TOKEN, Comment
from lab.internet import Reply, Request, Responder
from lab.places import CHECKOUT, SANDBOXD
from proxy.mcp.github.rules import GH_SOCKET
from sandboxd.jail.protocol import MCP_PORT

CALLS = 40
SERVER, PLAIN_API = "mcp.bench.test", API.replace("https", "http")
REST = "/repos/acme/app/issues/1/comments?per_page=100"
QUERY = '{ repository(owner: "acme", name: "app") { issue(number: 1) { comments(first: 100) { nodes { body } } } } }'
READ = {"method": "get_comments", "owner": "acme", "repo": "app", "issue_number": 1}


def measure(setting: Setting) -> Iterator[Row]:
    github, replies = GitHub(), dict[tuple[str, bytes], Reply]()
    environment = setting.environment | {"GITHUB_TOKEN": TOKEN, "GITHUB_REPOSITORY": "acme/app"}
    shutil.copy(CHECKOUT / "bench/tool_client.py", setting.workspace)
    (setting.workspace / "read").write_text(json.dumps(READ))

    def remembering(respond: Responder) -> Responder:
        """So that little of the time is the stand-in's."""

        def remembered(request: Request) -> Reply:
            request.headers["Authorization"] = f"Bearer {TOKEN}"  # which a direct call lacks
            if (key := (request.target, request.body)) not in replies:
                replies[key] = respond(request)
            return replies[key]

        return remembered

    def call(command: list[str], **policy: str) -> str:
        (path := setting.directory / "github.yaml").write_text(json.dumps({"tools": {"github": policy}}))
        prefix = [SANDBOXD, "run", "--policy", str(path), "--"] if policy else []
        return setting.call(*prefix, *command, env=environment)

    def ms(command: list[str], per: float = 1, **policy: str) -> float:
        return float(call(command, **policy)) / per

    def gh(path: str, *flags: str) -> dict[str, float]:
        curl, way = ["sh", "-c", TIMED, "sh", *flags], ["--noproxy", "*", "--abstract-unix-socket", GH_SOCKET]
        # GraphQL refuses with a status of 200.
        if "Finding" not in (reply := call(["curl", "-s", *flags, *way, PLAIN_API + path], mode="gh-proxy")):
            raise SystemExit(f"a wrong answer: {reply[:500]}")
        ours = [*curl, *way, *[PLAIN_API + path] * CALLS]
        direct = [*curl, "--cacert", str(setting.internet.authority.file), *[API + path] * CALLS]
        return in_turns(
            {"ours": lambda: ms(ours, 1e6 * CALLS, mode="gh-proxy"), "direct": lambda: ms(direct, 1e6 * CALLS)}, 3
        )

    def tool() -> dict[str, float]:
        client, url = ["python3", "tool_client.py", str(CALLS), "0", "issue_read", "read"], f"http://{SERVER}:80/"
        ours = [*client, f"http://127.0.0.1:{MCP_PORT}/mcp/github"]
        return in_turns({"ours": lambda: ms(ours, mode="remote", url=url), "direct": lambda: ms([*client, url])}, 3)

    with (
        closing(setting.internet.site("api.github.com", remembering(github))),
        closing(setting.internet.site(SERVER, remembering(github_mcp.over_http(PLAIN_API)))),
    ):
        for words, count, size in (("one comment", 1, 1), ("30 comments of 5 KB", 30, 5000)):
            github["acme/app"].issue(1).comments = [Comment("maya", report(n, size)) for n in range(count)]
            replies.clear()
            for way, figures in {
                "`gh`'s REST": gh(REST),
                "`gh`'s GraphQL": gh("/graphql", "--json", json.dumps({"query": QUERY})),
                "GitHub's tools": tool(),
            }.items():
                work = f"time added to reading {words} by {way} ({figures['direct']:.2f} ms directly)"
                yield Row(work, "ms", figures["ours"] - figures["direct"])
