"""`make bench`, or `make bench ARGS="startup tunnels"` for some groups."""

import os
import platform
import sys

from bench import (
    awf,
    builds,
    commands,
    console,
    enclaves,
    github,
    inspection,
    memory,
    model_calls,
    outputs,
    plain_traffic,
    scale,
    startup,
    tools,
    tunnels,
    workflows,
)
from bench.setting import Setting

GROUPS = {
    "startup": startup.measure,
    "builds": builds.measure,
    "commands": commands.measure,
    "tunnels": tunnels.measure,
    "plain": plain_traffic.measure,
    "inspection": inspection.measure,
    "models": model_calls.measure,
    "tools": tools.measure,
    "github": github.measure,
    "outputs": outputs.measure,
    "enclaves": enclaves.measure,
    "workflows": workflows.measure,
    "awf": awf.measure,
    "console": console.measure,
    "scale": scale.measure,
    "memory": memory.measure,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"no group {', '.join(unknown)}; choose from {', '.join(GROUPS)}")
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Linux {platform.release()}, Python {platform.python_version()}"
    )
    print("\n| Work | sandboxd | Peer | Ratio | Target | Met |\n|---|---|---|---|---|---|", flush=True)
    with Setting() as setting:
        for name in sys.argv[1:] or GROUPS:
            for row in GROUPS[name](setting):
                print(row, flush=True)
