"""Whatever goes wrong, the input is untouched, an earlier output is intact, and no part of a file is left."""

import errno
import itertools
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

import pyquant
from pyquant.files import disk

from ..fuzz import fuzz_readers
from . import generated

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
    assert set(itertools.islice(fuzz_readers.cases(reader, tmp_path, seed=0), 200)) == {True, False}


def test_a_tensor_outlives_its_file_being_rewritten_from_it(tmp_path, write_with_gguf):
    weights = np.arange(17 << 20, dtype=np.float32)  # 68 MiB: no size makes mapping the default
    pyquant.save(path := tmp_path / "theirs.gguf", {"w": weights})
    write_with_gguf({"w": pyquant.load(path)["w"]})
    assert np.array_equal(pyquant.load(path)["w"], weights)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "tokenizer.model", "README"])
def test_the_target_may_not_be_part_of_the_checkpoint(tmp_path, weights, cli, name):
    save_file({"w": weights}, tmp_path / "part.safetensors")
    (tmp_path / name).write_text(json.dumps({"weight_map": {"w": "part.safetensors"}}))
    before = snapshot(tmp_path)
    for source in (tmp_path, tmp_path / "part.safetensors"):
        assert (
            "would be lost" in cli("quantize", source, tmp_path / name, "q4_0", "--keep-names", status=2).err
        )
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away")
def test_a_target_keeps_its_owner(target, either_draft):
    target.touch(0o640)
    os.chown(target, 1234, 4321)
    pyquant.save(target, {})
    status = target.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 4321, 0o640) and status.st_size


def test_no_shard_is_left_if_one_fails(tmp_path, target):
    source = generated.arguments("split q4_0", tmp_path, target)[0]
    before = snapshot(tmp_path)

    def fail_late(done, total):
        if done > 0.9 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pyquant.quantize_file(source, target, "q4_0", keep_split=True, progress=fail_late)
    with pytest.raises(ValueError, match="is the input"):
        pyquant.quantize_file(source, tmp_path / "split.gguf", "q4_0", keep_split=True)
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
def test_many_threads_in_little_address_space(model, target, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    code = "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (300_000 << 10,) * 2)"
    code += "; import pyquant.cli; sys.exit(pyquant.cli.main())"
    done = run_python(code, "quantize", model, target, "q4_0", "--threads", "48")
    assert (done.returncode, done.stderr) == (0, "") and len(pyquant.load(target)) == len(pyquant.load(model))


def test_threads_that_cannot_start_are_done_without(model, target, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pyquant.quantize_file(model, alone := target.with_name("alone.gguf"), "q4_0", threads=1)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    pyquant.quantize_file(model, target, "q4_0", threads=8)
    assert target.read_bytes() == alone.read_bytes()


def test_running_out_of_memory_is_no_failed_check(model, cli, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(disk, "empty", refuse)
    assert cli("inspect", model, status=2).err == "pyquant inspect: out of memory\n"
