"""The commits or the file that a record itself holds. It opens no file and starts no process."""

import base64

from sandboxd.outputs.changes import Changes
from sandboxd.outputs.code.reading import read_bundle
from sandboxd.outputs.item import Json, Rejected


class Inline:
    def changes(self, record: Json) -> Changes:
        return read_bundle(_decoded(record, "bundle"))

    def content(self, record: Json) -> bytes:
        return _decoded(record, "content")


def _decoded(record: Json, key: str) -> bytes:
    if key not in record:
        raise Rejected(f"the record has no {key}")
    try:
        return base64.b64decode(record[key], validate=True)
    except (TypeError, ValueError):
        raise Rejected(f"{key}: expected base64") from None
