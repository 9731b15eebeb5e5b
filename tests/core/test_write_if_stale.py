from pathlib import Path

import pytest

from uavcv.core.errors import UavcvError
from uavcv.core.output_directory import OutputDirectory


def test_writes_only_stale_files(tmp_path):
    target = tmp_path / "a.txt"

    def write_text(text, fingerprint, **options):
        return OutputDirectory(tmp_path).write_if_stale(
            target, fingerprint, lambda path: path.write_text(text), **options
        )

    assert write_text("first", "1") == len("first")
    assert write_text("second", "1") is None
    assert target.read_text() == "first"
    assert write_text("second", "2") == len("second")
    write_text("third", "2", refresh=True)
    assert target.read_text() == "third"


def test_generator_is_not_started_for_current_file(tmp_path):
    directory, target = OutputDirectory(tmp_path), tmp_path / "a.txt"
    directory.write_if_stale(target, "1", [b"a", b"b"])
    chunks = iter([b"c"])
    directory.write_if_stale(target, "1", chunks)
    assert (target.read_bytes(), list(chunks)) == (b"ab", [b"c"])


def test_refresh_does_not_replace_untracked_file(tmp_path):
    (target := tmp_path / "a.txt").write_text("notes")
    with pytest.raises(UavcvError, match="was not written by uavcv"):
        OutputDirectory(tmp_path).write_if_stale(target, "", Path.touch, refresh=True)
    assert target.read_text() == "notes"
