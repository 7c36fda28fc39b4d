import os

import pytest

from autodiff.runtime import cache

KEY = cache.key("a module")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODIFF_CACHE_DIR", str(tmp_path))


def files():
    return [path for path in cache.directory().rglob("*") if path.is_file()]


def test_an_entry_is_read_back_under_its_own_key_only():
    cache.write(KEY, b"code")
    assert cache.read(KEY) == b"code"
    assert cache.read(cache.key("a ", "module")) is None


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[::-1], lambda x: x + b"more"])
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(damage):
    cache.write(KEY, b"code")
    [path] = files()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read(KEY) is None
    cache.write(KEY, b"code")
    assert cache.read(KEY) == b"code"


def test_an_entry_under_the_wrong_name_is_a_miss():
    cache.write(KEY, b"code")
    cache.write(cache.key("other"), b"other code")
    first, second = files()
    first.replace(second)
    assert cache.read(KEY) is cache.read(cache.key("other")) is None


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_entries_are_private_and_one_that_others_can_write_is_ignored():
    cache.write(KEY, b"code")
    [path] = files()
    assert [each.stat().st_mode & 0o077 for each in (path, path.parent, cache.directory())] == [0, 0, 0]
    path.chmod(0o666)
    assert cache.read(KEY) is None


def test_a_folder_that_cannot_be_made_is_only_a_miss(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTODIFF_CACHE_DIR", str(tmp_path / "file" / "cache"))
    cache.write(KEY, b"code")
    assert cache.read(KEY) is None


def test_the_size_is_bounded_and_a_used_entry_stays(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 500_000)
    cache.write(KEY, b"code")
    for number in range(200):
        for path in files():
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert cache.read(KEY) == b"code"
        cache.write(cache.key(str(number)), bytes(10_000))
    assert 250_000 < sum(path.stat().st_size for path in files()) <= 500_000
