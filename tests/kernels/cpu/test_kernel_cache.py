"""The cache of compiled kernels, with a real compiler and a library of one function."""

import os
import tempfile
from pathlib import Path

import pytest

from kvrelay.kernels.cpu import build
from kvrelay.process.storage import StorageError
from tests.support.namespaces import call_isolated, mount_small_disk


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for name in ("sources", "cache", "tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "sources/answer.c").write_text("int answer(void) { return 42; }\n")
    monkeypatch.setattr(build, "SOURCES", tmp_path / "sources")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/kvrelay"


def load(root, *disks):
    """In a new process, since a library is loaded once. A disk is `folder:free KiB:options`."""
    for disk in disks:
        name, free_kib, options = disk.split(":")
        mount_small_disk(Path(root, name), int(free_kib), options)
    build.SOURCES, tempfile.tempdir = Path(root, "sources"), f"{root}/tmp"
    try:
        result = build.compiled_library([]).answer()
    except StorageError as error:
        result = str(error)
    left = [*Path(root, "tmp").glob("kvrelay*"), *Path(root, "cache").rglob("*.partial")]
    return [result, list(map(str, left))]


@pytest.mark.parametrize("disk", ["0:rw", "8:rw", "64:ro", "256:noexec"])
def test_kernels_load_though_the_cache_cannot_be_used(cache, tmp_path, disk):
    assert call_isolated(load, tmp_path, f"cache:{disk}") == [42, []]


def test_the_cache_needs_no_room_in_tmpdir(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    assert call_isolated(load, tmp_path, "tmp:0:rw") == [42, []]


def test_with_no_room_anywhere_one_line_says_so(cache, tmp_path):
    line, left = call_isolated(load, tmp_path, "cache:0:rw", "tmp:0:rw")
    assert "No space left on device" in line
    assert "XDG_CACHE_HOME" in line
    assert ("\n" in line, left) == (False, [])


@pytest.mark.parametrize("share", [0, 0.3])
def test_truncated_files_are_built_again(cache, tmp_path, share):
    assert call_isolated(load, tmp_path) == [42, []]
    sizes = {file: file.stat().st_size for file in cache.glob("*.*o")}
    assert len(sizes) == 2
    for file, size in sizes.items():
        os.truncate(file, int(size * share))
    assert call_isolated(load, tmp_path) == [42, []]
    assert {file: file.stat().st_size for file in sizes} == sizes


def test_an_intact_library_needs_no_compiler(cache, tmp_path, monkeypatch):
    call_isolated(load, tmp_path)
    monkeypatch.setenv("CC", "absent")
    assert build.compiled_library([]).answer() == 42


def test_no_other_user_can_write_to_the_cache(cache):
    cache.mkdir()
    cache.chmod(0o777)
    build.compiled_library([])
    assert cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("given_away", ["folder", "library"])
def test_another_users_library_is_not_loaded(cache, tmp_path, monkeypatch, given_away):
    """Whoever plants one can compute its name and its checksum."""
    genuine = build._build(build._cache_folder(), [])
    (tmp_path / "planted.c").write_text("int answer(void) { return 13; }\n")
    build._compile([*build.FLAGS, str(tmp_path / "planted.c")], genuine)
    if os.geteuid() == 0:
        os.chown(cache if given_away == "folder" else genuine, 12345, -1)
    else:  # only root can give a file away
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert build.compiled_library([]).answer() == 42
