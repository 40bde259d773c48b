"""Calls through the MCP gateway, masked and recorded, against the same server called directly."""

import json
import shutil
from collections.abc import Callable, Iterator

from bench import peers
from bench.figures import Row, in_turns, milliseconds
from bench.outputs import report
from bench.setting import Setting
from lab.places import CHECKOUT, SANDBOXD
from sandboxd.jail.protocol import MCP_PORT

MODULES = CHECKOUT / ".tools/mcp/node_modules"
EVERYTHING, URL = f"{MODULES}/.bin/mcp-server-everything", "http://127.0.0.1:3001/mcp"
SECRET = {"env": {"API_TOKEN": "made-up-for-the-benchmark"}}
SCRIPTS = {
    "run": 'echo "$INPUT_MESSAGE"',
    "py": "print(json.dumps(inputs))",
    "script": "return message",
    "go": "json.NewEncoder(os.Stdout).Encode(inputs)",
}


def measure(setting: Setting) -> Iterator[Row]:
    shutil.copy(CHECKOUT / "bench/tool_client.py", setting.workspace)

    def jail(name: str, policy: dict) -> list[str]:
        (path := setting.directory / f"{name}.yaml").write_text(json.dumps(policy))
        return [SANDBOXD, "run", "--policy", str(path), "--"]

    def calls(prefix: list[str], way: str, count: int, size: int = 5, rest: float = 0) -> Callable[[], float]:
        (setting.workspace / str(size)).write_text(json.dumps({"message": "x" * size}))
        client = ["python3", "tool_client.py", str(count), str(rest), "echo", str(size), way]
        return lambda: float(setting.call(*prefix, *client))

    gateway = f"http://127.0.0.1:{MCP_PORT}/mcp"
    servers = {
        "stdio": (EVERYTHING, {"command": EVERYTHING, "mounts": [str(MODULES)], **SECRET}),
        "HTTP": (URL, {"url": URL, "headers": SECRET["env"]}),
    }
    with setting.serving("env", "PORT=3001", EVERYTHING, "streamableHttp"):
        peers.wait_for_port("127.0.0.1", 3001)
        for kind, (direct, server) in servers.items():
            prefix = jail(kind, {"mcp-servers": {"it": server}})
            for words, size, count, target in (("small", 5, 500, 2), ("200 KB", 200_000, 100, None)):
                ways = {"ours": calls(prefix, f"{gateway}/it", count, size), "direct": calls([], direct, count, size)}
                ms = in_turns(ways, rounds=5)
                work = f"time added to a {words} call of a server on {kind} ({ms['direct']:.2f} ms directly)"
                yield Row(work, "ms", ms["ours"] - ms["direct"], at_most=target)

    proposing = jail("outputs", {"safe-outputs": {"create-issue": {"max": 1000}}})
    for words, body in (("one line", "It crashes."), ("a report of 10 KB", report(1, 10_000))):
        (setting.workspace / "issue").write_text(json.dumps({"title": "A report", "body": body}))
        client = [
            *proposing,
            "python3",
            "tool_client.py",
            "100",
            "0",
            "create_issue",
            "issue",
            f"{gateway}/safeoutputs",
        ]
        ms = in_turns({"ours": lambda client=client: float(setting.call(*client))}, rounds=3)
        yield Row(f"proposing an issue of {words}", "ms", ms["ours"])

    with peers.docker(setting) as docker:
        contenders, jails = {"docker": milliseconds(lambda: setting.call(*docker, "true"))}, {}
        for language, source in SCRIPTS.items():
            script = {"description": "Echoes.", "inputs": {"message": {}}, language: source, **SECRET}
            jails[language] = jail(language, {"mcp-scripts": {"echo": script}})
            contenders[f"a `{language}` script"] = calls(jails[language], f"{gateway}/mcpscripts", 5, rest=0.25)
        contenders["a `run` script, back to back"] = calls(jails["run"], f"{gateway}/mcpscripts", 30)
        contenders["start"] = milliseconds(lambda: setting.call(*jails["run"], "true"))
        ms = in_turns(contenders, rounds=5)
    theirs, start = ms.pop("docker"), ms.pop("start")
    for work, ours in ms.items():
        yield Row(work, "ms", ours, "docker run", theirs, at_most=1 / 5)
    yield Row("`sandboxd run -- true` with a script in its policy file", "ms", start, "docker run", theirs)
