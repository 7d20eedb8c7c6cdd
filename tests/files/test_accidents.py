"""Whatever goes wrong, the input is untouched, an earlier output is intact, and no part of a file is left."""

import errno
import itertools
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import pyquant
from pyquant.files import disk

from ..fuzz import fuzz_readers

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, limits and signals")


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def nothing_changes(model, target):
    target.write_bytes(b"an earlier output")
    before = snapshot(target.parent)
    yield
    assert snapshot(target.parent) == before


@pytest.fixture(params=["unnamed draft", "named draft"])
def either_draft(request, monkeypatch):
    if request.param == "named draft":
        monkeypatch.setattr(disk, "_open_unnamed", lambda folder: None)


def run_python(code, *words):
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, timeout=300)


@posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_target_may_not_be_an_input(model, cli, link):
    link(model, alias := model.with_name("alias.gguf"))
    before, matrix = snapshot(model.parent), model.with_suffix(".imatrix")
    for source, target in ((model, model), (model, alias), (alias, model), (model, matrix)):
        assert "is the input" in cli("quantize", source, target, "q4_0", "--imatrix", matrix, status=2).err
    assert snapshot(model.parent) == before


@posix
def test_saving_over_a_mapped_file_harms_neither(model, either_draft):
    mapped = pyquant.load(model, mmap=True)
    view, copy = mapped["output.weight"], mapped["output.weight"].copy()
    pyquant.save(model, {"only": view})
    for array in (view, mapped["output.weight"], pyquant.load(model)["only"]):
        np.testing.assert_array_equal(array, copy)


@posix
def test_a_target_keeps_its_link_and_mode(tmp_path, target, either_draft):
    (real := tmp_path / "real").touch(0o600)
    target.symlink_to(real)
    pyquant.save(target, {})
    assert target.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and real.read_bytes()[:4] == b"GGUF"


@posix
def test_only_a_regular_file_is_read_or_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (pipe, tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(ValueError, match="a folder or a device"):
            pyquant.save(path, {})
    with pytest.raises(ValueError, match="not a regular file"):
        pyquant.load(pipe)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_in_the_middle(model, target, nothing_changes, either_draft, error):
    def fail(done, total):
        raise error

    with pytest.raises(type(error)):
        pyquant.quantize_file(model, target, "q4_0", threads=3, progress=fail)


@posix
def test_no_room_for_the_file(model, target, nothing_changes):
    code = "import resource, sys, pyquant.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    done = run_python(f"{code}; sys.exit(pyquant.cli.main())", "quantize", model, target, "q8_0")
    assert done.returncode == 2 and "too large" in done.stderr and target.name in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a killed process leaves its draft")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_signal_in_the_middle(model, target, nothing_changes, name):
    number = getattr(signal, name)
    code = "import signal, sys, pyquant; signal.signal(signal.SIGINT, signal.default_int_handler)"
    code += f"; pyquant.quantize_file(*sys.argv[1:], progress=lambda *_: signal.raise_signal({int(number)}))"
    assert run_python(code, model, target, "q4_0").returncode == -number


def test_a_source_cut_short_in_the_middle(model, target):
    with pytest.raises(ValueError, match="cut short or rewritten after it was opened"):
        pyquant.quantize_file(model, target, "q4_0", threads=1, progress=lambda *_: os.truncate(model, 100))
    assert not target.exists()


@posix
def test_a_file_cut_short_after_loading(model):
    loaded, mapped = pyquant.load(model), pyquant.load(model, mmap=True)
    held, copy = loaded["output.weight"], mapped["output.weight"].copy()
    os.truncate(model, 0)
    np.testing.assert_array_equal(held, copy)
    for opened in (loaded, mapped):
        with pytest.raises(ValueError, match="cut short"):
            opened["output.weight"]


@pytest.mark.parametrize("reader", fuzz_readers.READERS)
def test_damaged_files_are_refused_or_usable(tmp_path, reader):
    assert set(itertools.islice(fuzz_readers.cases(reader, tmp_path, seed=0), 500)) == {True, False}
