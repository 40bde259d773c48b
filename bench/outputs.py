"""Vetting proposals, against what markdown-it-py takes only to parse their text."""

import json
from collections.abc import Callable, Iterator
from itertools import count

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
# The parser skips through plain words and code, so these are the least favourable. Each has something to clean.
PROSE = """Run {n} failed while it restored the cache, and the two runs after it failed in the same way. The archive is
written by one job and read by another, and nothing makes the second wait for the first. When the runner is busy, the
reader finds half a file, takes it for a corrupt one and removes it. The writer then reports success, which is why the
summary looks healthy. I asked @dev{n} whether the order was ever fixed, and it seems that it held only by chance.

"""
LOG = "2026-03-01T02:14:07Z ERROR worker-{n} could not restore the cache: unexpected end of file (store/cache.py:120)\n"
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


def report(number: int, size: int, section: str = SECTION) -> str:
    text = ""
    while len(text.encode()) < size:
        text += section.format(n=number + len(text))
    return text


def measure(setting: Setting) -> Iterator[Row]:
    outputs = {"create-issue": {"max": 1000}, "gates": {"secrets": False}}
    policy = setting.directory / "outputs.yaml"
    policy.write_text(json.dumps({"network": {"allowed": ["bench.test"]}, "safe-outputs": outputs}))

    numbers, parser = count(), MarkdownIt("commonmark").enable("table")

    def vetting(bodies: list[str]) -> Callable[[], float]:
        path = setting.directory / f"proposals-{next(numbers)}.jsonl"
        records = ({"type": "create_issue", "title": f"Report {n}", "body": body} for n, body in enumerate(bodies))
        path.write_text("\n".join(map(json.dumps, records)))

        def work() -> None:
            assert len(vet(str(policy), str(path), {"GITHUB_REPOSITORY": "o/r"}).approved) == len(bodies)

        return milliseconds(work)

    def parsing(bodies: list[str]) -> Callable[[], float]:
        return milliseconds(lambda: sum(len(parser.parse(body)) for body in bodies))

    def row(work: str, ours: Callable[[], float], peer_name: str, peer: Callable[[], float], at_most: int) -> Row:
        ms = in_turns({"ours": ours, "peer": peer}, rounds=3, rest=0)
        return Row(work, "ms", ms["ours"], peer_name, ms["peer"], at_most=at_most)

    reports = [report(n, 10_000) for n in range(1000)]
    for kind, bodies in {
        "reports": reports,
        "plain prose": [report(n, 10_000, PROSE) for n in range(1000)],
        "a log in a fence": [f"{PROSE.format(n=n)}```\n{report(n, 9_500, LOG)}```" for n in range(1000)],
    }.items():
        yield row(
            f"vetting 1,000 items of 10 KB: {kind}", vetting(bodies), "markdown-it-py's parse", parsing(bodies), 3
        )
    yield row("vetting 1,000 reports", vetting(reports), "100 of them", vetting(reports[:100]), 15)
    large, small = (vetting([report(n, size) for n in range(30)]) for size in (50_000, 5_000))
    yield row("vetting 30 reports of 50 KB", large, "of 5 KB", small, 15)
    large, small = (vetting([f"a\n\n{p * (size // len(p))}" for p in HOSTILE.values()]) for size in (50_000, 5_000))
    yield row("vetting 50 KB of each hostile text below", large, "5 KB of each", small, 15)

    rules = sanitise.Rules(hosts=("bench.test",))

    def cleaning(piece: str, size: int) -> Callable[[], float]:
        """With a limit that cuts nothing, so that all of it is read."""
        return milliseconds(lambda: sanitise.markdown(piece * (size // len(piece)), rules, 10 * size))

    for shape, piece in HOSTILE.items():
        whole, tenth = cleaning(piece, 1 << 20), cleaning(piece, (1 << 20) // 10)
        yield row(f"sanitising 1 MiB of {shape}", whole, "a tenth of it", tenth, 15)
