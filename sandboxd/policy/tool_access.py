"""The files and variables that lead any program in the agent's jail to the gateway."""

import json

from proxy.mcp.policy import RESULTS_DIRECTORY

DIRECTORY = RESULTS_DIRECTORY.rpartition("/")[0]
CONFIG, COMMANDS = f"{DIRECTORY}/config.json", f"{DIRECTORY}/bin"

# It needs only bash. The gateway reads the words, since only it knows each tool's schema.
_COMMAND = r"""#!/usr/bin/env bash
request=$(mktemp) || exit 125
trap 'rm -f "$request"' EXIT
{{
    printf '%s\0' "$#" "$@"
    if [ "$#" = 2 ] && [[ $2 = [.-] ]]; then cat; fi
}} >"$request"
exec 3<>/dev/tcp/127.0.0.1/{port} || exit 125
printf 'POST /cli/{name} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\nContent-Length: %d\r\n\r\n' "$(wc -c <"$request")" >&3
cat "$request" >&3
read -r _ status _ <&3
while read -r header <&3 && [ "$header" != $'\r' ]; do :; done
[ "$status" = 200 ] && cat <&3 && exit
cat <&3 >&2
[ "$status" = 400 ] && exit 2
exit 1
"""


def urls(names: list[str], port: int) -> dict[str, str]:
    return {name: f"http://127.0.0.1:{port}/mcp/{name}" for name in names}


def files(servers: dict[str, str], commands: list[str], port: int) -> dict[str, str]:
    configuration = {"mcpServers": {name: {"type": "http", "url": url} for name, url in servers.items()}}
    scripts = {f"{COMMANDS}/{name}": _COMMAND.format(name=name, port=port) for name in commands}
    return {CONFIG: json.dumps(configuration, indent=2) + "\n", **scripts}
