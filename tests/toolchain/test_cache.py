import errno
import os
import stat

import pytest

from fx_fuser.errors import FuserError
from fx_fuser.toolchain import cache

A, B, C = (cache.key(name) for name in "abc")


def only(suffix):
    (path,) = cache.directory().glob(f"*.{suffix}")
    return path


def test_many_keys_share_one_file():
    cache.store([A, B], b"library")
    assert [cache.load(key) for key in (A, B, C)] == [b"library", b"library", None]
    assert only("data").read_bytes() == b"library"


def test_a_key_tells_its_parts_apart():
    assert cache.key("ab", "c") != cache.key("a", "bc")


def test_the_default_place_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("FX_FUSER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.root() == tmp_path / "fx_fuser"


@pytest.mark.parametrize("suffix", ["key", "data"])
@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: old[:-3], lambda old: old[:-1] + b"\xff", lambda old: old[:-1] + b"\0"],
    ids=["empty", "truncated", "changed", "zeroed"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(suffix, damage):
    cache.store([A], b"library")
    only(suffix).write_bytes(damage(only(suffix).read_bytes()))
    assert cache.load(A) is None
    cache.store([A], b"library")
    assert cache.load(A) == b"library"


def test_an_entry_under_the_wrong_name_is_a_miss():
    cache.store([A], b"library")
    only("key").rename(cache.directory() / f"{B}.key")
    assert cache.load(B) is None


def test_entries_are_private_whatever_the_umask():
    previous = os.umask(0)
    try:
        cache.store([A], b"library")
    finally:
        os.umask(previous)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache.directory(), only("key"), only("data"))]
    assert modes == [0o700, 0o600, 0o600]


@pytest.mark.parametrize("place", [cache.directory, lambda: only("key"), lambda: only("data")])
def test_nothing_is_loaded_from_where_others_can_write(place, caplog):
    cache.store([A], b"library")
    place().chmod(0o777)
    assert cache.load(A) is None
    assert "other users can write" in caplog.text


def test_nothing_is_loaded_from_another_users_folder(monkeypatch):
    cache.store([A], b"library")
    folder, someone_else = cache.directory(), os.getuid() + 1
    monkeypatch.setattr(cache, "directory", lambda: folder)
    monkeypatch.setattr(os, "getuid", lambda: someone_else)
    assert cache.load(A) is None


@pytest.mark.parametrize(("call", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_disk_warns_once_and_still_reads(call, code, monkeypatch, caplog):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    cache.store([A], b"library")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        cache.store([B], b"second")
        cache.store([C], b"third")
    assert [cache.load(key) for key in (A, B, C)] == [b"library", None, None]
    assert caplog.text.count(os.strerror(code)) == 1
    assert not list(cache.directory().glob("*.partial"))


def test_the_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setenv("FX_FUSER_CACHE_MB", "1")
    cache.store([A], b"a" * 400_000)
    cache.store([B], b"b" * 400_000)
    for path in cache.directory().iterdir():
        os.utime(path, (1, 1))
    cache.load(A)
    cache.store([C], b"c" * 400_000)
    assert [cache.load(key) is not None for key in (A, B, C)] == [True, False, True]
    assert cache.usage().keys == 2


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("FX_FUSER_CACHE_MB", "2GB")
    with pytest.raises(FuserError, match=r"FX_FUSER_CACHE_MB .* '2GB'"):
        cache.store([A], b"library")


def test_what_a_killed_writer_left_is_removed_in_time():
    old, recent = (cache.prepare() / f"{key}.partial" for key in (A, B))
    old.touch()
    recent.touch()
    os.utime(old, (1, 1))
    cache.store([C], b"library")
    assert only("partial") == recent


def test_a_store_lists_the_folder_only_when_it_may_be_full(monkeypatch):
    monkeypatch.setenv("FX_FUSER_CACHE_MB", "1")
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(folder) or scandir(folder))
    for number in range(300):
        cache.store([cache.key(str(number))], number.to_bytes(10_000))
    assert 2 <= len(listings) <= 15
    assert 700_000 < cache.usage().bytes <= 1 << 20
