import os
import stat
from types import SimpleNamespace

import pytest

import ka
from ka import cache

DEVICE = SimpleNamespace(cache_key=lambda: "one device")

SCRIPT = """
    import numpy as np, ka
    from helper import shifted

    @ka.kernel
    def fill(out, named):
        out[ka.global_id()] = shifted(named["a"] + named["b"])

    out = np.zeros(2)
    for _ in range(10):
        fill(out, {"a": 1.0, "b": 2}, ndrange=2)
    print(out[1], *ka.stats())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_cached(key, size=10):
    built = []
    value = cache.fetch(key, DEVICE, lambda: built.append(key) or key * size)
    assert value == key * size
    return not built


def test_processes_share_code_until_a_helper_changes(python, tmp_path):
    (tmp_path / "helper.py").write_text("def shifted(x):\n    return x + 1\n")
    together = [python(SCRIPT, wait=False, PYTHONHASHSEED=str(seed)) for seed in range(4)]
    assert [process.communicate()[0].split()[0] for process in together] == ["4.0"] * 4
    assert python(SCRIPT, PYTHONHASHSEED="9").stdout == "4.0 0 1\n"
    (tmp_path / "helper.py").write_text("def shifted(x):\n    return x + 20\n")
    assert python(SCRIPT).stdout == "23.0 1 0\n"


def test_hits_and_compiles_are_counted_apart(folder):
    before = ka.stats()
    assert [is_cached("a"), is_cached("a"), is_cached("b")] == [False, True, False]
    assert (ka.stats().compiles - before.compiles, ka.stats().cache_hits - before.cache_hits) == (2, 1)
    assert cache.fetch("a", SimpleNamespace(cache_key=lambda: "another"), lambda: 0) == 0


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-3], lambda b: b.replace(b"aaaaaaaaaa", b"aaaaabaaaa")])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    is_cached("a")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_cached("a"), is_cached("a")] == [False, True]


@pytest.mark.skipif(os.name != "posix", reason="files have no modes here")
def test_only_private_files_are_trusted(folder, monkeypatch):
    is_cached("a")
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert [is_cached("a"), is_cached("a")] == [False, True]
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(RuntimeWarning, match="another user"):
        assert [is_cached("a"), is_cached("b")] == [False, False]
    assert list(folder.iterdir()) == [entry]


def test_a_folder_that_cannot_be_written_costs_only_time(folder, monkeypatch):
    is_cached("a")

    def refuse(*args):
        raise PermissionError

    for name in ("open", "utime"):  # permissions would not stop root
        monkeypatch.setattr(os, name, refuse)
    assert [is_cached("a"), is_cached("b"), is_cached("b")] == [True, False, False]
    monkeypatch.setenv("KA_CACHE_DIR", str(next(folder.iterdir()) / "inside a file"))
    assert not is_cached("a")


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setenv("KA_CACHE_SIZE", "5K")
    for key in "bcdefghij":
        for entry in folder.glob("*"):
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        is_cached("a", 1000)
        is_cached(key, 1000)
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 5 * 1024
    assert [is_cached(key, 1000) for key in "ajb"] == [True, True, False]


def test_clearing_leaves_other_files(folder, python):
    is_cached("a")
    (folder / "notes.txt").write_text("mine")
    assert "removed 1 " in python(["-m", "ka", "--clear-cache"]).stdout
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
