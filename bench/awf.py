"""How long `awf` takes to run `true`, beside `sandboxd run`."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.figures import Row, in_turns, milliseconds
from bench.setting import Setting
from lab.places import SANDBOXD

AWF = Path(SANDBOXD).with_name("awf")


def measure(setting: Setting) -> Iterator[Row]:
    shared, tools = setting.directory / "gh-aw", setting.directory / "tools"
    for directory in (shared, tools):
        directory.mkdir()
    # As many names as a compiled workflow has.
    domains = [f"host{number}.bench.test" for number in range(50)]
    aliases = {f"alias{number}": [f"copilot/*m{number}*", f"anthropic/*m{number}*"] for number in range(60)}
    config = {
        "network": {"allowDomains": domains, "isolation": True},
        "apiProxy": {"enabled": True, "enableTokenSteering": True, "maxRuns": 50, "maxAiCredits": 1000}
        | {"maxCacheMisses": 5, "models": aliases},
        "container": {"imageTag": "1.0"},
        "logging": {"proxyLogsDir": f"{shared}/firewall/logs", "auditDir": f"{shared}/firewall/audit"},
    }
    (file := setting.directory / "awf.json").write_text(json.dumps(config))
    compiled = [
        *(f"--config={file}", f"--container-workdir={setting.workspace}", f"--mount={shared}:{shared}:rw"),
        *(f"--mount={tools}:{tools}:ro", f"--mount={tools}:/host{tools}:ro", "--env-all", "--skip-pull"),
    ]
    alike = [
        *(f"--allow-domains={','.join(domains)}", "--max-turns=50", "--max-ai-credits=1000", "--live", "--env-all"),
        *(f"--mount={shared}:rw", f"--mount={tools}"),
    ]
    shell = ("/bin/bash", "-c", "true")
    work = {
        "awf": partial(setting.call, AWF, "--allow-domains=bench.test", "--", "true"),
        "run": partial(setting.in_jail, "true"),
        "compiled": partial(setting.call, AWF, *compiled, "--", *shell),
        "alike": partial(setting.in_jail, *shell, flags=alike),
    }
    ms = in_turns({name: milliseconds(each) for name, each in work.items()}, rounds=30)
    yield Row("`awf -- true`", "ms", ms["awf"], "`sandboxd run`", ms["run"], at_most=1.25)
    peer = "`sandboxd run` with those mounts and rules"
    yield Row("the same as a compiled workflow calls it", "ms", ms["compiled"], peer, ms["alike"], at_most=1.25)
