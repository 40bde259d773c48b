"""Long lists of hosts, taken out of a YAML text before it is parsed. The parser takes 35 µs for each item.

Each run of plain items is replaced by one marker. Only if the parser then finds every marker as a whole item of a
list was each run a list's items, and not part of a comment or a string.
"""

import os
import re

MIN_ITEMS = 50

_HOST = rb"(?:[\w-]++\.)++[a-z]{2,}+(?::[0-9]++)?+"  # no number, date or boolean is spelled so
_ITEM = rb"""(?:=?+%(host)b|"(?:=|\*\.)?+%(host)b"|'(?:=|\*\.)?+%(host)b')""" % {b"host": _HOST}
_BLOCK = re.compile(rb"(?m)^( *+- )%(item)b(?:\r?\n\1%(item)b){%(n)d,}+(?=\r?\n)" % {b"item": _ITEM, b"n": MIN_ITEMS})
_FLOW = re.compile(rb"(\[\s*+)%(item)b(?:,\s++%(item)b(?=\s*[,\]])){%(n)d,}+" % {b"item": _ITEM, b"n": MIN_ITEMS})


class LongLists:
    def __init__(self, text: bytes) -> None:
        self.runs: dict[str, list[str]] = {}
        # An alias could carry a marker to a second place.
        self.text = text if b"&" in text else _FLOW.sub(self._take_out, _BLOCK.sub(self._take_out, text))

    def _take_out(self, run: re.Match[bytes]) -> bytes:
        words = run[0].translate(None, b"\"',[").decode().split()
        self.runs[marker := f"run-{os.urandom(8).hex()}"] = words[1::2] if words[0] == "-" else words
        return run[1] + marker.encode()

    def put_back(self, items: list[object]) -> list[object]:
        whole: list[object] = []
        for item in items:
            whole += self.runs.pop(item) if isinstance(item, str) and item in self.runs else [item]
        return whole
