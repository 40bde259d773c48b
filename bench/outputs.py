"""Vetting proposals, against what markdown-it-py takes only to parse their text."""

import json
from collections.abc import Callable, Iterator

from markdown_it import MarkdownIt

from bench.figures import Row, in_turns, milliseconds
from bench.setting import Setting
from sandboxd.outputs import sanitise
from sandboxd.outputs.proposals import vet

# A report as agents write them. Each section has a mention, a closing keyword, a comment, a tag and links to clean.
SECTION = """## Finding {n}: the cache in `store/cache_{n}.py` is never emptied

The nightly build has failed {n} times since the change to **session handling**. @dev{n} first saw it, and
[the guide](https://docs.bench.test/guide/{n}#cache) says that entries expire after an hour. They do not: a
Map<String> of them grows until the runner is out of memory. Fixes #{n}, see also https://blog.elsewhere.test/{n}.
<!-- checked twice -->

- [x] Reproduced on `main` with `make test ARGS="-k cache"`
- [ ] Compare with [an older report](https://tracker.elsewhere.test/{n} "report")
  - Ошибка возникает только ночью, 只在夜间出现 🌙

| File | Lines | Note |
|---|---|---|
| `store/cache_{n}.py` | 120 | the *expiry* check is skipped |
| `store/session.py` | 48 | holds a reference to each entry |

<details>
<summary>The function</summary>

```python
@cached
def entry(key: str) -> Entry:
    return fetch(f"https://internal.example/{{key}}")  # never dropped
```

</details>

> [!NOTE]
> Emptying it at the end of each request is the smallest change, and costs about 3% in the usual run.

"""
HOSTILE = {
    "open brackets": "[",
    "unfinished links": "[a](",
    "unfinished comments": "<!--",
    "unfinished tags": "<a href='",
    "backticks": "`a``b",
    "mentions": "-@a",
    "glued URLs": "https://bench.test/`a`",
    "nested quotes": "> ",
    "quotes that end lazily": "> # a\nb\n",
    "list items": "- a\n",
    "definitions": "[a]: b\n",
    "table cells": "a|b\n-|-\n|||||\n",
    "split keywords": "f*i*x ",
    "entities": "&#38;#64;",
}


def report(number: int, size: int) -> str:
    text = ""
    while len(text.encode()) < size:
        text += SECTION.format(n=number + len(text))
    return text


def measure(setting: Setting) -> Iterator[Row]:
    outputs = {"create-issue": {"max": 1000}, "gates": {"secrets": False, "dependencies": False}}
    policy = setting.directory / "outputs.yaml"
    policy.write_text(json.dumps({"network": {"allowed": ["bench.test"]}, "safe-outputs": outputs}))

    def vetting(bodies: list[str]) -> Callable[[], float]:
        path = setting.directory / f"{len(bodies)}-{len(bodies[0])}.jsonl"
        records = ({"type": "create_issue", "title": f"Report {n}", "body": body} for n, body in enumerate(bodies))
        path.write_text("\n".join(map(json.dumps, records)))

        def work() -> None:
            assert len(vet(str(policy), str(path), {"GITHUB_REPOSITORY": "o/r"}).approved) == len(bodies)

        return milliseconds(work)

    bodies, parser = [report(n, 10_000) for n in range(1000)], MarkdownIt("commonmark").enable("table")
    contenders = {
        "ours": vetting(bodies),
        "parse": milliseconds(lambda: sum(len(parser.parse(body)) for body in bodies)),
        "few": vetting(bodies[:100]),
        "small": vetting([report(n, 5_000) for n in range(30)]),
        "large": vetting([report(n, 50_000) for n in range(30)]),
    }
    ms = in_turns(contenders, rounds=3)
    yield Row("vetting 1,000 items of 10 KB", "ms", ms["ours"], "markdown-it-py's parse", ms["parse"], at_most=3)
    yield Row("the same, against a tenth of the items", "ms", ms["ours"], "100 items", ms["few"], at_most=15)
    yield Row("vetting 30 items of 50 KB", "ms", ms["large"], "of 5 KB", ms["small"], at_most=15)

    rules = sanitise.Rules(hosts=("bench.test",))

    def cleaning(piece: str, size: int) -> Callable[[], float]:
        """With a limit that cuts nothing, so that all of it is read."""
        return milliseconds(lambda: sanitise.markdown(piece * (size // len(piece)), rules, 10 * size))

    for shape, piece in HOSTILE.items():
        ms = in_turns({"all": cleaning(piece, 1 << 20), "tenth": cleaning(piece, (1 << 20) // 10)}, rounds=3, rest=0)
        yield Row(f"sanitising 1 MiB of {shape}", "ms", ms["all"], "a tenth of it", ms["tenth"], at_most=15)
