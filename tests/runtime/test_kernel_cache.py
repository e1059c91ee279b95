import errno
import logging
import os
import subprocess
import sys

import pytest

from onnx_exec.runtime import cache
from onnx_exec.runtime.opencl import OpenCLDevice

SOURCE = "kernel void one(global int *out) { *out = 1; }"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_EXEC_CACHE_DIR", str(tmp_path / "cache"))
    return cache.folder()


@pytest.fixture
def compiles(cpu, caplog):
    """Whether a device with nothing in memory has to compile the source."""

    def build(source=SOURCE):
        caplog.clear()
        with caplog.at_level(logging.INFO, "onnx_exec.build"):
            program = OpenCLDevice(cpu.handle, cpu.id, cpu.kind).build(source, "a test")
        assert program.handle.all_kernels()[0].function_name == "one"
        return "Compiling" in caplog.text

    return build


def start(script):
    return subprocess.Popen([sys.executable, "-c", f"from onnx_exec.runtime import cache\n{script}"])


def test_only_the_same_source_is_found_again(compiles):
    assert [compiles(), compiles(), compiles(SOURCE + " ")] == [True, False, True]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]],
    ids=["empty", "short", "one_bit"],
)
def test_a_damaged_entry_is_built_again_and_mended(folder, compiles, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_that_the_driver_refuses(folder, compiles):
    compiles()
    cache.store(next(folder.iterdir()).name, b"not a program")
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_under_another_name_is_not_used(folder):
    cache.store("a", b"code")
    (folder / "a").rename(folder / "b")
    assert cache.load("b") is None


def test_a_folder_that_cannot_be_made(folder, compiles):
    folder.parent.touch()
    assert [compiles(), compiles()] == [True, True]


def test_a_full_disk_keeps_the_old_entry_and_leaves_no_scraps(folder, monkeypatch):
    def full(descriptor, mode):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    cache.store("a", b"old")
    monkeypatch.setattr(os, "fdopen", full)
    cache.store("a", b"new")
    assert (cache.load("a"), os.listdir(folder)) == (b"old", ["a"])


def test_a_writer_that_dies_leaves_the_old_entry(folder, monkeypatch):
    cache.store("a", b"old")
    assert (
        start("cache.Path.replace = lambda *_: cache.os._exit(9)\ncache.store('a', bytes(999))").wait() == 9
    )
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    assert cache.load("a") == b"old"
    monkeypatch.setattr(cache, "MAX_BYTES", 500)
    cache.store("b", b"new")
    assert sorted(os.listdir(folder)) == ["a", "b"]


def test_processes_that_write_at_once_read_whole_entries():
    script = """for _ in range(200):
        cache.store("a", bytes([{n}]) * 50_000)
        assert cache.load("a") in (bytes([1]) * 50_000, bytes([2]) * 50_000)"""
    assert [process.wait() for process in [start(script.format(n=n)) for n in (1, 2)]] == [0, 0]


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for age, name in enumerate("abc"):
        cache.store(name, bytes(1000))
        os.utime(folder / name, (age, age))
    cache.load("a")
    cache.store("d", bytes(1000))
    assert sorted(os.listdir(folder)) == ["a", "c", "d"]


@posix_only
def test_it_is_private(folder, monkeypatch):
    cache.store("a", b"code")
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / "a")] == [0, 0]
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    assert cache.load("a") is None
