"""Downloads, from a local server."""

import hashlib
from pathlib import Path

import pytest

from must_da.console import UserError
from must_da.downloads import RemoteFile, download_directory, download_missing
from must_da.files import list_files

CHECKSUM = "md5:" + hashlib.md5(b"digits").hexdigest()


def test_a_failure_names_each_url_with_its_cause_and_keeps_nothing(server):
    urls = tuple(server.url + path for path in ("503/a.bin", "page/a.bin", "a.bin"))
    files = {"set/a.bin": RemoteFile(urls, CHECKSUM), "set/b.bin": RemoteFile((server.url + "b.bin",), CHECKSUM)}
    with pytest.raises(UserError, match="HTTP 503.*checksum.*HTTP 404.*b.bin as data/set/b.bin.*demo"):
        download_missing(files, Path("data"))
    assert list(list_files("data")) == []
    assert len(server.requests) == 6  # Two passes over three URLs.


def test_a_page_is_not_kept_instead_of_an_archive_without_a_checksum(server):
    with pytest.raises(UserError, match="not a .zip file"):
        download_directory(RemoteFile((server.url + "page/a.zip",)), Path("data/set"))
    assert list(list_files("data")) == []


def test_an_existing_file_is_not_downloaded_again(server):
    Path("served/a.bin").write_bytes(b"digits")
    for _ in range(2):
        download_missing({"a.bin": RemoteFile((server.url + "a.bin",), CHECKSUM)}, Path("data"))
    assert Path("data/a.bin").read_bytes() == b"digits" and server.requests == ["/a.bin"]
