import json

import pytest
from safetensors.numpy import load_file, save_file

from . import tiny


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folder of a case, to read and not to change."""
    root = tmp_path_factory.mktemp("checkpoints")
    return lambda case: root / case if (root / case).exists() else tiny.write_checkpoint(root / case, case)


@pytest.fixture
def altered(tmp_path):
    """Writes a case in float32, then changes its tensors (None removes one) and its settings."""

    def write(case, tensors=(), **settings):
        case = tiny.CASES[case]._replace(dtype="float32", shards=1)
        folder = tiny.write_checkpoint(tmp_path / "model", case)
        held = load_file(folder / "model.safetensors") | dict(tensors)
        save_file({name: t for name, t in held.items() if t is not None}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(case.config | settings))
        return folder

    return write
