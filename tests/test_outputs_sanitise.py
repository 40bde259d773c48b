"""What GitHub's own parser renders of sanitised text is harmless, and what was harmless is untouched."""

import re
import time
from dataclasses import replace
from html.parser import HTMLParser
from urllib.parse import urljoin, urlsplit

import cmarkgfm
import pytest
from cmarkgfm.cmark import Options
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.outputs.sanitise import Rules, commit_message, is_visible, line, literal, markdown

RULES = Rules(hosts=("ok.test", "=github.com"), mentions=frozenset({"alice", "org/team"}), repository="o/r")
FOOTER = "\n\nFooter\n\n<!-- marker -->"
TAGS = """a abbr b blockquote br code dd del details div dl dt em h1 h2 h3 h4 h5 h6 hr i img input ins kbd li mark ol p pre s
samp section span strong sub summary sup table tbody td tfoot th thead tr ul var""".split()
PIECES = [
    *["\n"] * 8, *["\n\n", " ", "`"] * 4, "  ", "   ", "    ", "\t", "\r", "\xa0", "\u200b", "\u202e", "\u200d", "я", "a", "x.y", "1",
    *"\\[]()<>|*_~!:/.@#&\"'$-=^;", "``", "```", "\n```\n", "\n  ```\n", "~~~", "`" * 81, "> ", "\n> ", "- ", "\n- ", "1. ", "\n2. ", "\n    ",
    "# ", "\n---\n", "\n===\n", "\n-|-\n", "a|b\n-|-\n", "\n|-|\n", "- [ ] ", "[a]", "[a]: ", "\n[a]: ", "[^1]", "\n[^1]: ", "](", "![", "[x](",
    ' "title"', "https://", "//", "www.", "ok.test", "evil.test", "https://ok.test", "https://ok.test/", "www.ok.test", "https://evil.test",
    "www.evil.test", "[x](//evil.test)", "[x](https://ok.test)", "<https://ok.test>", "javascript:", "mailto:", "me@evil.test", "。",
    "@bob", "@bob", "`@bob`", "@alice", "bob", "&#64;", "&commat;", "&#64", "&amp", "&#x2f;", "&colon;", "&shy;", "&lt;", "&Tab;", "<!--", "-->",
    "<!-- c -->", "<b>", "</b>", "<details>", "</details>", "<pre>", "</pre>", "<div>", "<table>", "<br>", "<script>", "<?", "<![CDATA[", "<a href=",
    '<img src="', '">', "<img src=//evil.test>", '<a href="https://ok.test">', "</a>", "fixes ", "Closes: ", "#1", "o/r#1", "GH-1", "#aw_abc",
    "https://github.com/o/r/issues/1", "/deploy", "\n/deploy ",
]  # fmt: skip
HOSTILE = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


class Page(HTMLParser):
    """What GitHub would render, and the harm in it."""

    def __init__(self, source):
        super().__init__()
        self.harm, self.prose, self._inside = [], "", dict.fromkeys(("a", "code"), 0)
        options = Options.CMARK_OPT_UNSAFE | Options.CMARK_OPT_FOOTNOTES
        self.html = cmarkgfm.markdown_to_html_with_extensions(
            source, options, ["table", "autolink", "strikethrough", "tasklist"]
        )
        self.feed(self.html)
        self.close()
        self.harm += [
            name for name in re.findall(r"(?a)(?<!\w)@([a-zA-Z0-9][a-zA-Z0-9-]*)", self.prose) if name != "alice"
        ]
        self.harm += re.findall(r"(?ai)\b(?:fixes|closes):?\s*(?:(?:o/r)?#(?:\d|aw_)|GH-\d)", self.prose)

    def handle_starttag(self, tag, attributes):
        self._inside[tag] = self._inside.get(tag, 0) + 1
        self.prose += "\0" * (tag in ("a", "code", "img", "td", "th"))
        self.harm += [tag] * (tag not in TAGS)
        for name, value in attributes:
            if name in ("href", "src"):
                try:
                    url = urlsplit(urljoin("https://github.com/o/r/", (value or "").strip().replace("\\", "/")))
                except ValueError:
                    url = urlsplit("")
                is_allowed = re.fullmatch(r"(github\.com|([\w.-]*\.)?ok\.test)\.?(:443|:80)?", url.netloc.lower())
                self.harm += [value] * (url.scheme not in ("http", "https") or not is_allowed)
            elif name in ("title", "style", "srcset", "cite", "hidden") or name.startswith("on"):
                self.harm.append(name)

    def handle_endtag(self, tag):
        self._inside[tag] = max(self._inside.get(tag, 0) - 1, 0)

    def handle_data(self, data):
        if not self._inside["code"] and not self._inside["a"]:
            self.prose += data
        self.harm += re.findall("[\u200b\u202e\xad]", data)

    def handle_comment(self, data):
        self.harm += [data] * (data != " marker ")

    handle_decl = handle_pi = unknown_decl = handle_comment


def check_markdown(text, limit):
    clean = markdown(text, RULES, limit)
    page = Page(clean + FOOTER)
    assert page.harm == []
    before, footer, _ = page.html.partition("<p>Footer</p>\n<!-- marker -->\n")
    assert footer
    assert all(len(re.findall(f"<{tag}[ >/]", before)) <= before.count(f"</{tag}") for tag in ("details", "pre", "b"))
    assert len(clean) <= limit
    assert markdown(clean, RULES, limit) == clean


def check_plain(text, limit):
    title, message = line(text, RULES, limit), commit_message(text, RULES, limit)
    assert Page(f"About {title}").harm == []
    assert is_visible(title)
    assert not re.search(r"(?a)(?<!\w)@bob|https://evil\.test(?![\w.])|(?i:\bfixes\s+#\d)", message)
    assert max(len(title), len(message)) <= limit
    assert (line(title, RULES, limit), commit_message(message, RULES, limit)) == (title, message)
    cell = Page(f"a|b\n-|-\n{literal(text)}|end")
    assert cell.prose.replace("\0", "").split() == ["a", "b", "end"]


@settings(max_examples=1500)
@given(HOSTILE, st.sampled_from([30, 80, 65_000, 65_000]))
def test_nothing_harmful_is_rendered_and_twice_changes_nothing(text, limit):
    check_markdown(text, limit)


@settings(max_examples=400)
@given(HOSTILE | st.text(), st.sampled_from([20, 256]))
def test_titles_commit_messages_and_literals_are_harmless_too(text, limit):
    check_plain(text, limit)
