import gguf
import numpy as np
import pytest

from pyquant.cli import main

from .generated import write_model


@pytest.fixture
def weights():
    return np.random.default_rng(0).standard_normal((6, 256), np.float32)


@pytest.fixture
def model(tmp_path):
    """A two-layer f16 GGUF, with model.imatrix beside it."""
    write_model(tmp_path / "model.gguf", layers=2)
    return tmp_path / "model.gguf"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its exit status, and returns what it printed."""

    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def write_with_gguf(tmp_path):
    """Writes theirs.gguf with the gguf package. A tensor is an array, or (bytes, ggml type)."""

    def write(tensors, prepare=lambda writer: None, **options):
        writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "test", **options)
        prepare(writer)
        for name, value in tensors.items():
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / "theirs.gguf"

    return write
