"""Tests of `send` to a local directory and an SFTP server."""

import os
import shutil
import sqlite3
from contextlib import closing as closing_context
from pathlib import Path

import fsspec
import paramiko
import pytest
from PIL import Image

from tests.support.scenes import (
    make_metadata_record,
    make_record,
    make_terrain,
    read_tree,
    save_photo,
    to_json_lines,
    write_text,
)
from tests.support.servers import run_in_background, wait_until
from uavcv.mission.spool import Spool
from uavcv.mission.transport import Destination


@pytest.fixture
def spool():
    save_photo("spool/a/é 1.png", make_terrain(200, 100))
    Path("spool/big.DNG").write_bytes(os.urandom(1_500_000))
    write_text("spool/z.geojsonl", to_json_lines(make_metadata_record("a/é 1.png")))
    write_text("spool/.log", "")
    return read_tree("spool")


def test_send_transfers_changed_files_in_priority_order(uavcv, spool):
    sent = uavcv("send spool base --previews 64").stdout.splitlines()
    assert sent == [
        f"base/{name}"
        for name in ("z.geojsonl", "previews/a/é 1.png.jpg", ".log", "a/é 1.png", "big.DNG")
    ]
    assert Image.open("base/previews/a/é 1.png.jpg").size == (64, 32)
    shutil.rmtree("base/previews")
    assert read_tree("base") == read_tree("spool") == spool
    assert uavcv("send spool base").stdout == ""
    write_text("spool/z.geojsonl", "changed")
    Path("base/big.DNG").write_bytes(bytes(1_500_000))
    assert uavcv("send spool base --force").stdout.split() == ["base/z.geojsonl", "base/big.DNG"]
    assert read_tree("base") == read_tree("spool")


def test_conflicting_remote_file_is_kept_unless_forced(uavcv, spool):
    write_text("base/big.DNG", "another flight's")
    shutil.copytree("spool/a", "base/a")
    assert uavcv("send spool base").stdout.split() == [
        "base/z.geojsonl",
        "base/.log",
        "base/version-2/big.DNG",
    ]
    assert Path("base/big.DNG").read_text() == "another flight's"
    assert uavcv("send spool base --force").stdout == "base/big.DNG\n"
    assert uavcv("send spool spool/copy", status=2).has_message("is inside the spool")


def test_open_stream_is_sent_up_to_last_metadata_record(uavcv, spool):
    with Path("spool/z.geojsonl").open("a") as stream, Path("spool/new.mp4").open("w"):
        print(
            to_json_lines(make_record("b.png", [0, 0, 1, 1])), end='{"ty', file=stream, flush=True
        )
        assert uavcv("send spool base", status=1).has_message("new.mp4", "still being written")
    assert read_tree("base") == spool
    uavcv("send spool base")
    assert read_tree("base") == read_tree("spool")


def test_sftp_resumes_after_disconnect_and_replaces_corrupt_partial(uavcv, spool, sftp):
    sftp.drop_after = 1_000_000
    assert uavcv(f"send spool {sftp.options}", status=1).has_message("--follow")
    assert not (sftp.root / "inbox/big.DNG").exists()
    uavcv(f"send spool {sftp.options}")
    assert read_tree(sftp.root / "inbox") == spool and sftp.received_bytes < 1_900_000
    (sftp.root / "inbox/big.DNG").unlink()
    sftp.drop_after = sftp.received_bytes + 500_000
    uavcv(f"send spool {sftp.options}", status=1)
    (partial_path,) = sftp.root.rglob("*.partial")
    partial_path.write_bytes(b"damaged")
    uavcv(f"send spool {sftp.options}")
    assert read_tree(sftp.root / "inbox") == spool


def test_host_keys_are_verified_and_password_is_redacted(uavcv, spool, sftp):
    Path("empty").touch()
    url = sftp.url.replace("pilot@", "pilot:hunter2@")
    result = uavcv(f"send spool {url} --known-hosts empty --follow", status=1)
    assert "host key is not known" in result.stderr and "hunter2" not in result.stderr
    paramiko.ECDSAKey.generate().write_private_key_file("other")
    assert uavcv(f"send spool {sftp.options} --identity other", status=1).has_message("login")
    sftp.host_key = paramiko.ECDSAKey.generate()
    assert uavcv(f"send spool {sftp.options}", status=1).has_message("differs from the known one")
    assert not sftp.received_bytes


def test_default_known_hosts_rejects_unknown_and_changed_keys(uavcv, spool, sftp, tmp_path):
    command, home = f"send spool {sftp.url} --identity id", str(tmp_path / "home")
    assert uavcv(command, status=1, HOME=home).has_message("host key is not known")
    assert not Path(home).exists()
    known_hosts = Path("known_hosts").read_text()
    write_text("home/.ssh/known_hosts", known_hosts)
    original_key, sftp.host_key = sftp.host_key, paramiko.ECDSAKey.generate()
    assert uavcv(command, status=1, HOME=home).has_message("differs from the known one")
    assert not sftp.received_bytes
    sftp.host_key = original_key
    uavcv(command, HOME=home)
    assert read_tree(sftp.root / "inbox") == spool
    assert Path("home/.ssh/known_hosts").read_text() == known_hosts


def test_follow_reconnects_after_disconnect(environment, spool, sftp):
    sftp.drop_after = 700_000
    with run_in_background(f"uavcv send spool {sftp.options} --follow -q >/dev/null", environment):
        wait_until(lambda: len(sftp.renamed_paths) == 4)
        write_text("spool/later.csv", "a,b")
        wait_until(lambda: len(sftp.renamed_paths) == 5)
    assert read_tree(sftp.root / "inbox") == read_tree("spool")


@pytest.fixture(params=["local", "sftp", "memory"])
def destination(request, tmp_path, monkeypatch):
    """Functions that send `card` in this process and read the destination's files."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    url, root, key_files = "inbox", Path("inbox"), ()
    if request.param == "sftp":
        server = request.getfixturevalue("sftp")
        url, root, key_files = (
            server.url,
            server.root / "inbox",
            (Path("id"), Path("known_hosts")),
        )
    elif request.param == "memory":
        url = f"memory://{tmp_path.name}"

    def send_card():
        spool = Spool(Path("card"), url, lambda: Destination(url, *key_files), pytest.fail)
        with closing_context(spool._state_db):
            return list(spool.sync_once())

    def read_files():
        if request.param != "memory":
            return read_tree(root)
        filesystem, prefix = fsspec.url_to_fs(url)
        paths = filesystem.find(prefix)
        return {path.removeprefix(f"{prefix}/"): filesystem.cat_file(path) for path in paths}

    return send_card, read_files


@pytest.mark.parametrize("delete_database", [False, True])
def test_flights_with_equal_file_names_are_stored_once(destination, delete_database):
    send_card, read_files = destination
    name, expected = "flight [1]/a*.dng", {}
    for prefix, content in [("", "first"), ("version-2/", "other"), ("version-3/", "third")]:
        write_text(f"card/{name}", content)
        os.utime(f"card/{name}", (0, 0))  # The camera's clock is unset.
        expected[prefix + name] = content.encode()
        for expected_names in ([prefix + name], []):
            if delete_database:
                shutil.rmtree("cache", ignore_errors=True)
            assert send_card() == expected_names
    write_text(f"card/{name}", "other")
    assert send_card() == []
    write_text(f"card/{name}", "other, appended")
    assert send_card() == [f"version-2/{name}"]
    assert read_files() == expected | {f"version-2/{name}": b"other, appended"}


@pytest.mark.parametrize("is_renamed", [False, True])
def test_interrupted_transfer_is_not_duplicated(destination, monkeypatch, is_renamed):
    send_card, read_files = destination
    shared_head = "x" * 20_000
    write_text("card/a.dng", shared_head + "1")
    send_card()
    write_text("card/a.dng", shared_head + "22")
    rename = Destination.rename_file

    def interrupt_rename(*arguments):
        if is_renamed:
            rename(*arguments)
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Destination, "rename_file", interrupt_rename)
        send_card()
    send_card()
    assert {name: content[20_000:] for name, content in read_files().items()} == {
        "a.dng": b"1",
        "version-2/a.dng": b"22",
    }


@pytest.mark.parametrize("destination", ["local"], indirect=True)
def test_version_1_database_skips_sent_files(destination, monkeypatch):
    send_card, _ = destination
    write_text("card/a.dng", "first")
    send_card()
    with closing_context(sqlite3.connect(next(Path("cache").rglob("*.sqlite")))) as database:
        database.executescript("DROP TABLE versions; PRAGMA user_version = 1")
    with monkeypatch.context() as patch:
        patch.delattr(Destination, "compute_digest")
        assert send_card() == []
    write_text("card/a.dng", "second")
    assert send_card() == ["version-2/a.dng"]


def test_symlinked_directory_is_reported(uavcv):
    write_text("card/a.txt", "a")
    write_text("elsewhere/b.txt", "b")
    Path("card/link").symlink_to("../elsewhere")
    assert uavcv("send card inbox", status=1).has_message("card/link", "symbolic link")
    assert read_tree("inbox") == {"a.txt": b"a"}
