"""Weight files that are damaged, or overwritten while they are hashed and read."""

import hashlib
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save

from kvrelay.errors import SetupError
from kvrelay.loader import weight_files
from kvrelay.loader.weight_files import SafetensorsFile

OLD, NEW = (save({"weight": torch.full((4,), value)}) for value in (1.0, 2.0))


def cached(folder, name):
    """Laid out as huggingface_hub does it."""
    blob, link = folder / "blobs" / name, folder / "model.safetensors"
    blob.parent.mkdir()
    blob.write_bytes(OLD)
    link.symlink_to(blob)
    return link


def overwrite(link):
    link.write_bytes(NEW)
    later = link.lstat().st_mtime_ns + 10**9  # the file system's clock is coarse
    os.utime(link, ns=(later, later))


def test_an_untouched_file_in_the_hub_cache_is_not_read_to_be_hashed(tmp_path):
    assert SafetensorsFile(cached(tmp_path, "a" * 64)).sha256() == "a" * 64


def test_a_file_that_was_overwritten_through_its_link_gets_its_new_hash(tmp_path):
    link = cached(tmp_path, hashlib.sha256(OLD).hexdigest())
    overwrite(link)
    assert SafetensorsFile(link).sha256() == hashlib.sha256(NEW).hexdigest()


def test_a_file_that_is_overwritten_while_it_is_loaded_is_refused(tmp_path):
    link = cached(tmp_path, hashlib.sha256(OLD).hexdigest())
    file = SafetensorsFile(link)
    file.sha256()
    overwrite(link)
    with pytest.raises(SetupError, match="changed since it was hashed"):
        file.read("weight")


def test_a_file_that_is_truncated_after_it_was_hashed_is_refused(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(OLD)
    file = SafetensorsFile(path)
    assert file.sha256() == hashlib.sha256(OLD).hexdigest()
    os.truncate(path, 0)
    with pytest.raises(SetupError, match="changed since it was hashed"):
        file.read("weight")


@pytest.mark.parametrize(
    "content",
    [OLD[:5], OLD[:20], OLD[:-1], OLD + b"x", OLD.replace(b"[4]", b"[5]"), b"\xff" * 64],
    ids=["in the length", "in the header", "in a tensor", "too long", "wrong shape", "noise"],
)
def test_a_damaged_file_is_refused_when_it_is_opened(tmp_path, content):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(SetupError, match=r"model\.safetensors is cut off, damaged"):
        SafetensorsFile(path)


def test_a_header_entry_that_is_a_list_is_refused_though_the_library_takes_it(tmp_path):
    header = b'{"weight": ["U8", [0], [0, 0]]}'
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(SetupError, match=r"model\.safetensors is cut off, damaged"):
        SafetensorsFile(path)


def test_the_library_never_maps_a_file_that_a_trainer_could_truncate(tmp_path, monkeypatch):
    (path := tmp_path / "model.safetensors").write_bytes(OLD)

    def open_after_truncation(*arguments):
        os.truncate(path, 0)
        return safe_open(*arguments)

    monkeypatch.setattr(weight_files, "safe_open", open_after_truncation)
    file = SafetensorsFile(path)
    with pytest.raises(SetupError, match="cut off"):
        file.sha256()
