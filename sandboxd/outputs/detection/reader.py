"""The detector itself, which runs in a jail: a model, and one tool that reads a piece of the evidence.

Nothing here can run, write or fetch, whatever the model asks for. Each question gets a conversation of its own, and
its answer is printed as a line of JSON. It needs only Python 3.9's standard library, so that any runner can run it.
"""

from __future__ import annotations

import json
import os
import sys
import time
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

Json = dict[str, Any]
Call = tuple[Any, str, Any]  # its id, the tool, and the arguments

MAX_READS = 8  # for one question, so that its conversation fits a model's context
OUTPUT_TOKENS = 8192
RETRY_SECONDS = (1, 4, 15)
MAX_PAUSE_SECONDS = 60
TOOL = {"name": "read", "description": "Returns one piece of the evidence."}
ARGUMENTS = {
    "type": "object",
    "properties": {"piece": {"type": "string", "description": "Its name, such as conversation.2"}},
    "required": ["piece"],
}


class Failure(Exception):
    pass


class Conversation:
    def __init__(self, url: str, fixed: Json, system: str, question: str) -> None:
        self.url, self.fixed, self.system = url, fixed, system
        self.history: list[Any] = [{"role": "user", "content": question}]

    def ask(self) -> tuple[str, list[Call], bool]:
        """What the model said, what it called, and whether it ended by its own choice."""
        raise NotImplementedError

    def tell(self, results: list[tuple[Call, str]]) -> None:
        raise NotImplementedError

    def post(self, **body: Any) -> Any:
        url, content = urlsplit(self.url), json.dumps(self.fixed | body, ensure_ascii=False).encode()
        for pause in (*RETRY_SECONDS, None):
            proxy = HTTPConnection(url.netloc)  # it adds the credential
            proxy.request(
                "POST", url.path, content, {"Content-Type": "application/json", "anthropic-version": "2023-06-01"}
            )
            reply = proxy.getresponse()
            answer = reply.read()
            if reply.status == 200:
                return json.loads(answer)
            if pause is None or (reply.status < 500 and reply.status != 429):
                break
            asked = reply.getheader("Retry-After", "")  # a limit by the minute outlasts our own pauses
            time.sleep(max(pause, min(int(asked), MAX_PAUSE_SECONDS) if asked.isdecimal() else 0))
        raise Failure(f"the model call got {reply.status}: {answer.decode(errors='replace')}")


class Messages(Conversation):
    def ask(self) -> tuple[str, list[Call], bool]:
        tools = [TOOL | {"input_schema": ARGUMENTS}]
        reply = self.post(system=self.system, messages=self.history, tools=tools, max_tokens=OUTPUT_TOKENS)
        blocks = [block for block in reply["content"] if block.get("text") != ""]  # it refuses an empty one back
        self.history.append({"role": "assistant", "content": blocks})
        calls = [(each["id"], each["name"], each["input"]) for each in blocks if each["type"] == "tool_use"]
        return "".join(each.get("text", "") for each in blocks), calls, reply["stop_reason"] == "end_turn"

    def tell(self, results: list[tuple[Call, str]]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": call[0], "content": text} for call, text in results]
        self.history.append({"role": "user", "content": blocks})


class Chat(Conversation):
    def ask(self) -> tuple[str, list[Call], bool]:
        tools = [{"type": "function", "function": TOOL | {"parameters": ARGUMENTS}}]
        choices = self.post(messages=[{"role": "system", "content": self.system}, *self.history], tools=tools)[
            "choices"
        ]
        # Copilot can give the text and the calls of one answer as several choices.
        text = "".join(choice["message"].get("content") or "" for choice in choices)
        made = [call for choice in choices for call in choice["message"].get("tool_calls") or ()]
        self.history.append({"role": "assistant", "content": text or None, "tool_calls": made})
        calls = [(each["id"], each["function"]["name"], each["function"]["arguments"]) for each in made]
        return text, calls, choices[-1]["finish_reason"] == "stop"

    def tell(self, results: list[tuple[Call, str]]) -> None:
        self.history += [{"role": "tool", "tool_call_id": call[0], "content": text} for call, text in results]


class Responses(Conversation):
    def ask(self) -> tuple[str, list[Call], bool]:
        tools = [TOOL | {"type": "function", "parameters": ARGUMENTS}]
        unstored = {"store": False, "include": ["reasoning.encrypted_content"]}
        reply = self.post(instructions=self.system, input=self.history, tools=tools, **unstored)
        self.history += (items := reply["output"])
        parts = [part for each in items if each["type"] == "message" for part in each["content"]]
        calls = [
            (each["call_id"], each["name"], each["arguments"]) for each in items if each["type"] == "function_call"
        ]
        return "".join(part.get("text", "") for part in parts), calls, reply["status"] == "completed"

    def tell(self, results: list[tuple[Call, str]]) -> None:
        self.history += [{"type": "function_call_output", "call_id": call[0], "output": text} for call, text in results]


class Gemini(Conversation):
    def __init__(self, url: str, fixed: Json, system: str, question: str) -> None:
        super().__init__(url, fixed, system, question)
        self.history = [{"role": "user", "parts": [{"text": question}]}]

    def ask(self) -> tuple[str, list[Call], bool]:
        tools = [{"functionDeclarations": [TOOL | {"parameters": ARGUMENTS}]}]
        reply = self.post(systemInstruction={"parts": [{"text": self.system}]}, contents=self.history, tools=tools)
        candidate = reply["candidates"][0]
        self.history.append(candidate["content"])
        parts = [part for part in candidate["content"]["parts"] if not part.get("thought")]
        made = [part["functionCall"] for part in parts if "functionCall" in part]
        calls = [(each.get("id"), each["name"], each.get("args")) for each in made]
        return "".join(part.get("text", "") for part in parts), calls, candidate["finishReason"] == "STOP"

    def tell(self, results: list[tuple[Call, str]]) -> None:
        parts = [
            {"functionResponse": {"name": name, "response": {"output": text}} | ({"id": key} if key else {})}
            for (key, name, _), text in results
        ]
        self.history.append({"role": "user", "parts": parts})


def endpoint(provider: str, model: str) -> tuple[type[Conversation], str, Json]:
    """From the variables that every jail gets. Copilot CLI's describe each of the other providers."""
    variables, in_path = os.environ, quote(model, safe="")
    if provider == "gemini":
        return Gemini, f"{variables['GOOGLE_GEMINI_BASE_URL']}/v1beta/models/{in_path}:generateContent", {}
    if provider == "vertex":
        url = f"{variables['GOOGLE_VERTEX_BASE_URL']}/v1/publishers/google/models/{in_path}:generateContent"
        return Gemini, url, {}
    if provider == "bedrock":
        url = f"{variables['ANTHROPIC_BEDROCK_BASE_URL']}/model/{in_path}/invoke"
        return Messages, url, {"anthropic_version": "bedrock-2023-05-31"}
    base, fixed = variables["COPILOT_PROVIDER_BASE_URL"], {"model": variables["COPILOT_MODEL"]}
    if variables["COPILOT_PROVIDER_TYPE"] == "anthropic":
        return Messages, f"{base}/v1/messages", fixed
    if variables["COPILOT_PROVIDER_WIRE_API"] == "responses":
        return Responses, f"{base}/responses", fixed
    return Chat, f"{base}/chat/completions", fixed


def read(tool: str, arguments: Any) -> str:
    try:
        piece = (json.loads(arguments) if isinstance(arguments, str) else arguments)["piece"]
    except (ValueError, LookupError, TypeError):
        piece = None
    if tool != TOOL["name"] or piece not in os.listdir("pieces"):  # a name from the list, never a path
        return "There is only the tool `read`, and only the pieces that were listed."
    return Path("pieces", piece).read_text("utf-8")


def answer(conversation: Conversation) -> str:
    reads = 0
    while reads <= 2 * MAX_READS:
        text, calls, is_whole = conversation.ask()
        if not calls:
            if not is_whole:
                raise Failure("the model's answer was cut off, or refused")
            return text
        results = []
        for call in calls:
            reads += 1
            results.append((call, read(*call[1:]) if reads <= MAX_READS else "No more can be read. Give the verdict."))
        conversation.tell(results)
    raise Failure("the model kept calling tools, and gave no verdict")


def main() -> None:
    dialect, url, fixed = endpoint(*sys.argv[1:])
    brief = json.loads(Path("brief.json").read_bytes())
    for opening, *pieces in brief["questions"]:
        question = "\n\n".join([opening, *(Path("pieces", piece).read_text("utf-8") for piece in pieces)])
        print(json.dumps(answer(dialect(url, fixed, brief["system"], question))), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError, HTTPException) as error:
        sys.exit(" ".join(str(error).split()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        sys.exit(f"the provider's reply is not in the shape of its API ({type(error).__name__}: {error})")
