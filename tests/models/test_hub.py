"""Hub names, against a stand-in for the hub that copies from a folder."""

import fnmatch
import shutil

import pytest

from pyquant import models

from . import tiny

huggingface_hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The model owner/name, and the folder that its files are fetched to."""
    repository, cache = tiny.write_checkpoint(tmp_path / "repository", "llama"), tmp_path / "c0ffee"
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (repository / name).write_text("not needed")
    cache.mkdir()

    def download(name, *, revision, allow_patterns, tqdm_class):
        if name != "owner/name":
            raise ConnectionError("no route\nand a long story")
        for path in repository.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                assert revision == ("c0ffee" if path.suffix == ".safetensors" else None)
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return repository, cache


def test_only_what_is_needed_is_fetched(hub):
    repository, cache = hub
    model = models.load("owner/name")
    assert model.metadata["general.name"] == "name" and "token_embd.weight" in model
    left = {path.name for path in repository.iterdir()} - {path.name for path in cache.iterdir()}
    assert left == {"pytorch_model.bin", "consolidated.safetensors", "modeling.py"}


@pytest.mark.parametrize(
    ("file", "text"), [("config.json", '{"model_type": "t5"}'), ("tokenizer.model", "?")]
)
def test_a_refusal_comes_before_the_weights(hub, file, text):
    repository, cache = hub
    (repository / file).write_text(text)
    with pytest.raises(ValueError, match="cannot convert"):
        models.load("owner/name")
    assert not list(cache.glob("*.safetensors"))


def test_what_may_be_a_path_is_not_sent_to_the_hub(hub, tmp_path):
    for source in ("./owner/name", "repository/typo", "a/b/c", "model.gguf", tmp_path / "name"):
        with pytest.raises(FileNotFoundError) as caught:
            models.load(source)
        assert "hub" not in caught.value.strerror
    with pytest.raises(FileNotFoundError, match=r"could not be fetched from the hub \(no route\)"):
        models.load("owner/other")
