"""How long `true` takes, with the firewall and the LLM proxy on."""

import json
import socket
from collections.abc import Iterator
from functools import partial

from bench import peers
from bench.figures import Row, in_turns, milliseconds
from bench.setting import SERVICES, Setting
from lab.places import SANDBOXD
from sandboxd.api import frames


def through_the_api(setting: Setting) -> None:
    policy = {"llm": ["anthropic"], "network": {"allowed": ["bench.test"]}}
    request = {"command": ["true"], "cwd": str(setting.workspace), "policy": policy, "environment": setting.environment}
    body = json.dumps(request)
    with socket.socket(socket.AF_UNIX) as api:
        api.connect(str(setting.daemon.socket))
        head = f"POST /v1/runs HTTP/1.0\r\nAccept: {frames.MEDIA_TYPE}\r\nContent-Length: {len(body)}\r\n\r\n"
        api.sendall((head + body).encode())
        reply = api.makefile("rb").read()
    if b'"reason":"exited","exit_status":0' not in reply:
        raise SystemExit(f"the run failed: {reply!r}")


def measure(setting: Setting) -> Iterator[Row]:
    no_daemon = {name: value for name, value in setting.environment.items() if name != "SANDBOXD_SOCKET"}
    no_daemon["SANDBOXD_STATE_DIR"] = str(setting.directory / "private")
    large, srt = setting.checkout("large", directories=500), peers.srt(setting)
    with peers.docker(setting) as docker:
        work = {
            "docker run": lambda: setting.call(*docker, "true"),
            "srt": lambda: setting.call(*srt, "true"),
            "private": lambda: setting.in_jail("true", env=no_daemon),
            "command": lambda: setting.in_jail("true"),
            "large": lambda: setting.in_jail("true", cwd=large),
            "bubblewrap": lambda: setting.call(*peers.BUBBLEWRAP, "true"),
            "api": lambda: through_the_api(setting),
        }
        timed = {name: milliseconds(each) for name, each in work.items()}
        ms = in_turns(timed, rounds=20)
    faster = min(("docker run", "srt"), key=ms.__getitem__)
    yield Row("`sandboxd run -- true`", "ms", ms["command"], faster, ms[faster], at_most=1 / 5)
    yield Row("the same in a checkout of 50,000 files", "ms", ms["large"], faster, ms[faster])
    yield Row("the same through the API", "ms", ms["api"], "bubblewrap", ms["bubblewrap"], at_most=3)
    ours, theirs = (in_turns({name: timed[name]}, rounds=200, rest=0)[name] for name in ("api", "bubblewrap"))
    yield Row("the same through the API, back to back", "ms", ours, "bubblewrap", theirs)
    yield from _with_policies(setting)
    yield Row("`sandboxd run -- true` with no daemon", "ms", ms["private"], "docker run", ms["docker run"], at_most=3)


def _with_policies(setting: Setting) -> Iterator[Row]:
    rules = [f"host{number}.team{number % 97}.example.test" for number in range(10_000)]
    for name, some in (("one", rules[:1]), ("many", rules)):
        listed = "".join(f"    - {rule}\n" for rule in some)
        (setting.directory / f"{name}.yaml").write_text(f"network:\n  allowed:\n{listed}")
    flags = {
        "plain": [],
        "flags": [f"--allow-domains={','.join(rules[at : at + 1000])}" for at in range(0, len(rules), 1000)],
        "one": [f"--policy={setting.directory}/one.yaml"],
        "many": [f"--policy={setting.directory}/many.yaml"],
        "ecosystems": ["--allow-domains=python,node,github"],
        "inspection": ["--allow-urls=inspected.test/*"],
    }
    command = (SANDBOXD, "run", *SERVICES)
    ms = in_turns(
        {name: milliseconds(partial(setting.call, *command, *more, "true")) for name, more in flags.items()}, 20
    )
    yield Row(
        "`sandboxd run -- true` with 10,000 rules in flags", "ms", ms["flags"], "one rule", ms["plain"], at_most=1.1
    )
    yield Row("the same with 10,000 rules in a policy file", "ms", ms["many"], "one rule", ms["one"], at_most=1.1)
    yield Row("the same with three ecosystems", "ms", ms["ecosystems"], "one rule", ms["plain"])
    yield Row("the same with a URL rule", "ms", ms["inspection"], "one rule", ms["plain"])
