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
    "https://github.com/o/r/issues/1", "/deploy", "\n/deploy ", "[a]: //evil.test\n", "\n\n[a]\n\n", "\n\n[^1]\n\n",
    "[`a`]", "\n[`a`]: b\n", "[^1]\n\n[^1]: a", "***",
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
        self._find_mentions(self.prose)
        self.harm += re.findall(r"(?ai)\b(?:fixes|closes):?\s*(?:(?:o/r)?#(?:\d|aw_)|GH-\d)", self.prose)

    def _find_mentions(self, text):
        names = re.findall(r"(?a)(?<!\w)@([a-zA-Z0-9][a-zA-Z0-9-]*)", text)
        self.harm += [name for name in names if name.lower() != "alice"]

    def handle_starttag(self, tag, attributes):
        self._inside[tag] = self._inside.get(tag, 0) + 1
        self.prose += "\0" * (tag in ("a", "code", "h1", "h2", "hr", "img", "li", "td", "th"))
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
        self.prose += "\0" * (tag in ("h1", "h2"))
        self._inside[tag] = max(self._inside.get(tag, 0) - 1, 0)

    def handle_data(self, data):
        if not self._inside["code"] and not self._inside["a"]:
            self.prose += data
            self._find_mentions(data)  # GitHub reads each text node alone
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
    assert not re.search(r"(?m)^(?:<p>)?/deploy$", re.sub("(?s)<code.*?</code>", "code", before))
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


def test_the_oracle_sees_each_kind_of_harm():
    for text in (
        "www.evil.test",
        "![](//evil.test)",
        "&#64;bob",
        "a<b>@bob",
        "Fixes #1",
        "<!-- c -->",
        "<form>",
        '[a](b "c")',
    ):
        assert Page(text).harm


@pytest.mark.parametrize(
    "text",
    [
        "Ошибка в сборке. Καλημέρα κόσμε. 构建失败（第３次）。",  # noqa: RUF001
        "می\u200cخواهم क्\u200dष 👨\u200d👩\u200d👧 🇯🇵 ❤\ufe0f 1\ufe0f\u20e3 🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",  # noqa: RUF001
        "```html\n<script src=https://evil.test></script> <!-- c --> @bob fixes #1\n/deploy\n```",
        "1. Run:\n   ```sh\n   curl https://evil.test\t@bob\n   ```\n\n> ```\n> @bob\n> ```",
        "Text\n\n    @bob <T>\n\n`@bob`, ``a ` <b> https://evil.test`` and `two\nlines @bob`",
        "| a | b |\n|:--|--:|\n| `@bob \\| x` | [c](https://ok.test/c) <br> d |",
        "- [ ] one\n- [x] two\n\n> [!WARNING]\n> Mind it.\n\nTitle\n=====",
        "<details open>\n<summary>More</summary>\n\n```\n@bob\n```\n\n</details>",
        '<img src="https://ok.test/a.png" width="20" alt="A chart"> <kbd>Ctrl</kbd>',
        "https://docs.ok.test/@scope/a_(b)?u=https://evil.test, <https://ok.test> (www.ok.test) [a](https://ok.test/@b)",
        "[https://ok.test](https://ok.test) [![a](https://ok.test/a)](docs/a.md) [b](#b) [c][1]\n\n[1]: https://ok.test",
        "A note.[^1]\n\n[^1]: Its text.",
        "Two[^a][^b]\n\n[^a]: One line\n  and another.\n[^b]: One line\n    **and** another.",
        "See [`a.b()`][] and [c].\n\n[`a.b()`]: docs/a.md\n[c]: https://ok.test",
        "Fix [the guide][1].\n\n[1]: https://ok.test",
        "Set $HOME to C:\\data\\style.",
        "```mermaid\nclassDiagram\n  <<interface>> A\n  style A fill:#f9f,stroke:#333;\n```",
        "Thanks @Alice and @org/team. See #1, pkg@1.2.3, a < b, i<n, AT&T, &lt;b&gt;, a[i](x, y), one ` and\n/usr/bin.",
        "```mermaid\ngraph TD\n  A[One<br>two] --> B\n```\n\n```math\n\\frac{a}{b}\n```\n\n$\\alpha^2$",
    ],
)
def test_what_is_harmless_comes_through_byte_for_byte(text):
    assert markdown(text, RULES, 65_000) == text


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("[a](https://evil.test/?secret) ![b](//evil.test)", "a (evil.test/redacted) b (evil.test/redacted)"),
        ("https://ok.test@evil.test/x and www.evil.test.", "(evil.test/redacted) and (evil.test/redacted)."),
        ("[a](https://ok.test\\@evil.test) [b](java&#115;cript:x)", "a (evil.test/redacted) b (redacted)"),
        ("https://\u043ek.test https://ok.test:8443", "(k.test/redacted) (ok.test/redacted)"),
        ("https://ok.test。evil.test", "https://ok.test 。evil.test"),
        ("https://gist.github.com me@evil.test", "(gist.github.com/redacted) `me@evil.test`"),
        ("[a][1]\n\n[1]: https://evil.test", "[a][1]"),
        ('<img src=//evil.test srcset="//evil.test" width=1 onerror=x>', "<img width=1>"),
        ("@bob &#64;bob @\u200bbob @<!-- -->bob \\@bob", "`@bob` `@bob` `@bob` `@bob` `@bob`"),
        ("@**bob** @alice\\-x", "`@`**bob** `@alice-x`"),
        ("<div>\n`@bob`\n</div>", "<div>\n`\uff20bob`\n</div>"),
        ("Fixes #1, **closes**: o/r#2, fix GH-3", "Fixes issue #1, **closes issue**: o/r#2, fix issue GH-3"),
        ("Resolves #aw_abc", "Resolves issue #aw_abc"),
        ("fixed https://github.com/o/r/issues/1", "fixed issue https://github.com/o/r/issues/1"),
        ('Fixes <a href="/o/r/issues/1">it</a>', 'Fixes issue <a href="/o/r/issues/1">it</a>'),
        ("Fixes [it](//github.com/o/r/issues/1)", "Fixes issue [it](//github.com/o/r/issues/1)"),
        ("Fixes [it]\n\n[it]: /o/r/issues/1", "Fixes issue [it]\n\n[it]: /o/r/issues/1"),
        ("#1@bob GH-1@bob", "#1`@bob` GH-1`@bob`"),
        ("@#aw_abc", "`@`#aw_abc"),
        ("\xa0/deploy", "`/deploy`"),
        ("    /deploy", "`/deploy`"),
        ("/deploy now\n> /close", "`/deploy` now\n> `/close`"),
        ('a<!-- b -->\x1b[31m\u202e\U000e0041 [c](d "e")\n\n[f]: g', "a [c](d)"),
        ("[^1]: unused", "\\[^1]: unused"),
        ("a|b\n-|-\nc|d|hidden", "a|b\n-|-\nc|d\\|hidden"),
        ("a|b\n-|-\n`c|d`|e", "a|b\n-|-\n`c\\|d`|e"),
        ("```mermaid\nA[<<img src=http:evil.test>]\n```", "```text\nA[<<img src=http:evil.test>]\n```"),
        ("```mermaid,x\nclick A b\n```", "```text\nclick A b\n```"),
        ("```js hidden\nopen", "```js\nopen\n```"),
        ("<details>\n\n<script>a</script> <!-- b", "<details>\n\n&lt;script>a&lt;/script> &lt;!-- b\n\n</details>"),
        ('<a href="b" target="c">d</a>', '<a href="b">d</a>'),
        ("`<!-- gh-aw-workflow-id: x -->`", "`<!-- quoted: gh-aw-workflow-id: x -->`"),
        ('```mermaid\nclick A "https://evil.test"\n```', '```text\nclick A "https://evil.test"\n```'),
        ("```math\n\\href{x}{y}\n```", "```text\n\\href{x}{y}\n```"),
        ("$\\phantom{x}$", "$\uff3cphantom{x}$"),
    ],
)
def test_what_is_harmful_is_made_inert(text, clean):
    assert markdown(text, RULES, 65_000) == clean


@pytest.mark.parametrize(
    "text",
    [
        "a|b\n-|-\n`x|@bob`",
        "a|b\n-|-\n`x\n@bob`",
        "`" * 81 + " @bob " + "`" * 81,
        "`` `a` `@bob`",
        "https://ok.test/`@bob ![](//evil.test)`",
        "`" * 300 + "\n" + "`" * 260 + "\n@bob\n" + "`" * 300,
        "> " * 100 + "@bob",
        "> a\n    > ```\n    > @bob",
        "a|b\n-|-\n<b>\n```\n@bob\n```",
        "[^1]\n\n[^1]: a\n\n    @bob",
        "[^1]\n\n[^1]: `a\n    ***\n    @bob`",
        "[`a]: b\n`@bob`",
        "[^`![](//evil.test) @bob`]",
        "<b>\xa0\n```",
        "- [ ] [a]: //evil.test\n\n[a]",
        "- [ ] \n\n  ```",
        "a@b.1@c",
        ">> > \t@bob",
        ">> >a\n \t# @bob",
        "2. \n    \n    @bob",
    ],
)
def test_where_the_two_parsers_disagree_no_harm_comes_of_it(text):
    check_markdown(text, 65_000)


def test_a_policy_sets_how_many_mentions_and_keywords_stay_and_where_references_lead():
    rules = replace(RULES, max_mentions=1, closing_keywords=1, references=("repo", "a/b"))
    assert markdown("@alice @alice fixes #1 fixes #2", rules, 99) == "@alice `@alice` fixes #1 fixes issue #2"
    assert markdown("A/b#1 c/d#1 https://github.com/c/d/pull/1", rules, 99) == "A/b#1 `c/d#1` (github.com/redacted)"
    for url in ("https://github.com/c/d/issues/1", "//github.com/c/d/issues/1", "/c/d/issues/1"):
        links = f'<a href="{url}">a</a> [b]({url}) [c]\n\n[c]: {url}'
        assert "c/d" not in markdown(links, rules, 999)
        assert markdown(own := links.replace("c/d", "a/b"), rules, 999) == own
    assert markdown("#1 GH-2 #aw_abc", replace(rules, references=()), 99) == "`#1` `GH-2` `#aw_abc`"


def test_hosts_are_matched_as_the_firewall_matches_them():
    rules = Rules(hosts=(*(f"h{n}.test" for n in range(100_000)), "*.a.test", "=b.test", "c.test:8443"))
    for host in ("x.h7.test", "x.a.test", "B.test", "c.test:8443"):
        assert rules.may_link(f"https://{host}/")
    for host in ("xh7.test", "a.test", "x.b.test", "c.test", "b.test:8443"):
        assert not rules.may_link(f"https://{host}/")


def test_a_text_that_is_cut_says_so_and_leaves_nothing_open():
    clean = markdown("<details>\n\n```\n" + "@bob\n" * 99, RULES, 70)
    assert clean.endswith("\n```\n\n</details>\n\n(truncated)")
    assert 60 < len(clean) <= 70
    assert line("one\ntwo <T> three four", RULES, 16) == "one two `<T>` t…"


def test_backticks_protect_nothing_in_a_commit_message():
    message = "Fix `@bob` [skip ci]\n\n`fixes #1` `https://evil.test/x` https://ok.test\n\nCo-authored-by: B <b@c.test>"
    assert commit_message(message, RULES, 999) == (
        "Fix `\uff20bob` (skip ci)\n\n`fixes issue #1` `(evil.test/redacted)` https://ok.test\n\n(Co-authored-by) B <b@c.test>"
    )
    assert line("`fixes #1`", RULES, 99) == "`fixes issue #1`"  # a squash merge makes a commit of a title


def test_line_ends_become_one_kind_and_a_lone_surrogate_goes():
    assert markdown("a\r\nb\rc\u2028d\u2029e\ud800", RULES, 99) == "a\nb\nc\nd\ne"


def test_only_text_with_no_hidden_character_is_visible():
    assert is_visible("ошибка ❤\ufe0f <!-- a -->")
    assert not any(is_visible(f"a{hidden}b") for hidden in "\0\t\n\x1b\u200b\u202e\u2028\U000e0041")


@pytest.mark.parametrize(
    "piece", ["[", "[a](", "<!--", "> # a\nb\n", "https://ok.test/`a`", "<div>-@a", "![<b></b>", "fix "]
)
def test_hostile_text_takes_linear_time(piece):
    def seconds(size):
        began = time.process_time()
        markdown(piece * (size // len(piece)), RULES, 10 * size)
        return time.process_time() - began

    assert seconds(100_000) < 30 * seconds(10_000) + 0.1
