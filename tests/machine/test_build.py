"""The cache and the compiler, with the smallest of the native libraries."""

import os
import subprocess
import sys

import pytest

from drygpu.machine import compat
from drygpu.machine.start import build, cache
from drygpu.settings import SetupError

LOCATE = "from drygpu.machine.start import build; print(build.no_driver().locate())"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "my cäche"))
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "prebuilt")
    return tmp_path / "my cäche"


def compiler(tmp_path, monkeypatch, script):
    path = tmp_path / "cxx"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


def test_eight_processes_compile_once(tmp_path, monkeypatch):
    compiler(tmp_path, monkeypatch, f'echo call >> "{tmp_path}/calls"; sleep 0.5; exec c++ "$@"')
    ranks = [subprocess.Popen([sys.executable, "-c", LOCATE], stdout=subprocess.PIPE) for _ in range(8)]
    assert len({rank.communicate()[0] for rank in ranks}) == 1
    assert [rank.returncode for rank in ranks] == [0] * 8
    assert (tmp_path / "calls").read_text() == "call\n"


def test_a_corrupt_library_is_rebuilt(home):
    path = build.no_driver().locate()
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    assert build.no_driver().locate().read_bytes() == whole
    assert home.stat().st_mode & 0o077 == 0


def test_a_build_killed_half_way_leaves_nothing_in_the_way(tmp_path, monkeypatch):
    compiler(tmp_path, monkeypatch, 'for last; do :; done; echo half > "$last"; kill -9 $PPID')
    assert subprocess.run([sys.executable, "-c", LOCATE]).returncode == -9
    monkeypatch.delenv("CXX")
    assert cache.is_whole(build.no_driver().locate())


def test_a_prebuilt_library_needs_no_compiler_and_no_cache(tmp_path, monkeypatch):
    library = build.no_driver()
    build.PREBUILT.mkdir()
    cache.store(build.PREBUILT / library.name, library.compile)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert library.locate().parent == build.PREBUILT


def test_a_process_without_a_path_can_compile(monkeypatch):
    monkeypatch.delenv("PATH")
    monkeypatch.delenv("CXX", raising=False)
    assert cache.is_whole(build.no_driver().locate())


def test_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match=r"no C\+\+ compiler was found.*apt install g\+\+"):
        build.no_driver().locate()


def test_a_failed_build_gives_its_first_error_and_keeps_the_log(tmp_path, monkeypatch, home):
    compiler(tmp_path, monkeypatch, "echo 'x.h:1: error: no such virtual' >&2; exit 1")
    with pytest.raises(SetupError, match=r"cannot be built for torch .*error: no such virtual.*core\.log"):
        build.core().locate()
    assert "no such virtual" in (home / "core.log").read_text()


def test_a_cache_that_others_can_write_is_refused(home):
    home.mkdir()
    home.chmod(0o777)
    with pytest.raises(SetupError, match="other users can write"):
        build.no_driver().locate()


def test_a_cache_that_cannot_be_made(home):
    home.write_text("a file")
    with pytest.raises(SetupError, match=r"cannot write to the cache.*DRYGPU_CACHE"):
        build.no_driver().locate()


def test_a_read_only_cache_serves_what_it_has(home):
    path = build.no_driver().locate()
    before = {each: each.stat().st_mtime_ns for each in home.iterdir()}
    home.chmod(0o500)
    try:
        assert build.no_driver().locate() == path
        assert {each: each.stat().st_mtime_ns for each in home.iterdir()} == before
    finally:
        home.chmod(0o700)


@pytest.mark.parametrize(
    ("version", "words"),
    [("__version__ = '2.1.0'", "too old"), ("__version__ = '2.14.0'\nhip: str = '6.4'", "ROCm"), (None, "not PyTorch")],
)
def test_a_torch_that_will_not_do(tmp_path, version, words):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    if version:
        (tmp_path / "torch/version.py").write_text(version)
    code = f"from {compat.__name__} import find_torch; find_torch()"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert words in done.stderr


@pytest.mark.parametrize(
    ("version", "pre_release"),
    [("2.13.0", False), ("2.13.0+cu130", False), ("2.13.0a0+79aa174.nv26.05", True), ("2.13.0.dev20260401+cpu", True)],
)
def test_only_a_pre_release_may_lack_what_its_release_added(tmp_path, monkeypatch, version, pre_release):
    monkeypatch.setattr(compat, "find_torch", lambda: compat.Torch(tmp_path, version, ""))
    assert compat.since((2, 13)) and not compat.since((2, 14))
    assert compat.lacks(object(), "_cuda_getCurrentSolverHandle") == pre_release
    assert compat.lacks(object(), "_HostMemPool") and not compat.lacks(object(), "_cuda_init")
