"""The threat model's page ties each promise to tests that exist."""

import re

from lab.places import CHECKOUT


def test_each_promise_names_tests_and_each_of_those_exists_once():
    sources = (path.read_text() for path in CHECKOUT.glob("tests/test_*.py"))
    defined = [name for source in sources for name in re.findall(r"(?m)^(?:async )?def (test_\w+)", source)]
    sections = (CHECKOUT / "docs/threat-model.md").read_text().split("\n## ")[1:]
    assert [section[0] for section in sections[:7]] == [*"1234567"]
    for section in sections:
        named = re.findall(r"`(test_\w+)`", section)
        assert named and "What remains" in section, section.partition("\n")[0]
        assert [name for name in named if defined.count(name) != 1] == []
