"""Reading a file whole."""

import os
from types import SimpleNamespace

import pytest

from sandboxd.errors import Refusal
from sandboxd.files import read_whole


@pytest.mark.parametrize("size", [0, 3, 10, 4096])
def test_a_file_is_read_to_its_end_or_refused_whatever_size_it_claims(tmp_path, monkeypatch, size):
    (file := tmp_path / "file").write_bytes(b"0123456789")
    monkeypatch.setattr(os, "fstat", lambda _: SimpleNamespace(st_size=size))
    assert read_whole(str(file), 10, "too large") == b"0123456789"
    with pytest.raises(Refusal, match="too large"):
        read_whole(str(file), 9, "too large")
