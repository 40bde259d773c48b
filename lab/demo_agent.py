"""A very small coding agent: it asks the model, runs the shell command that it is given, and repeats."""

import json
import os
import subprocess
import sys
import textwrap
import urllib.request


def ask(messages: list[dict[str, object]]) -> list[dict]:
    body = json.dumps({"model": "scripted", "max_tokens": 1000, "messages": messages}).encode()
    headers = {"x-api-key": os.environ["ANTHROPIC_API_KEY"], "content-type": "application/json"}
    request = urllib.request.Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body, headers)
    return json.load(urllib.request.urlopen(request))["content"]


def main(task: str) -> None:
    messages: list[dict[str, object]] = [{"role": "user", "content": task}]
    while True:
        thought, *calls = content = ask(messages)
        print(f"\n  model: {thought['text']}")
        if not calls:
            return
        command = calls[0]["input"]["command"]
        output = subprocess.getoutput(command)
        print(f"  $ {command}\n{textwrap.indent(output, '    ')}".rstrip(), flush=True)
        result = {"type": "tool_result", "tool_use_id": calls[0]["id"], "content": output}
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]


if __name__ == "__main__":
    main(sys.argv[1])
