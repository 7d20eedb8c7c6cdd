"""Turning paths and loaded models into what is compared: tensors that are read in parts, and metadata."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from .. import files
from ..analysis.metadata import MetadataDifference, compare_metadata
from ..analysis.operands import LazyTensor
from ..analysis.sets import Inventory, Tensors
from ..analysis.tolerance import SCALED
from ..files import Model
from ..files.config import read_config
from ..files.metadata import Strings
from ..files.scaled import with_scales_applied
from ..files.stored import Streamed, from_bytes
from ..files.tensor_types import FP8

_DUMPS = (".npy", ".npz")
_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja",
)  # fmt: skip
# Keys of config.json that say how a checkpoint was saved.
_ABOUT_SAVING = (
    "_name_or_path",
    "transformers_version",
    "dtype",
    "torch_dtype",
    "quantization_config",
    "use_cache",
)


def open_sides(expected: Any, actual: Any) -> tuple[Any, Any, list[MetadataDifference], bool]:
    """The sides with an Inventory for each model, how their metadata differs, and whether one is calibrated.

    A .npy file is one tensor with no name, as is a file of one tensor that is set against a tensor.
    """
    a, b = load_sides(expected, actual)
    models = [side for side in (a, b) if isinstance(side, Model)]
    is_calibrated = any(str(model.raw_metadata.get("pyquant.method")) == "calibrated" for model in models)
    is_bare = any(
        side.path.suffix.lower() == ".npy" if isinstance(side, Model) else not isinstance(side, Mapping)
        for side in (a, b)
    )
    if is_bare and all(
        len(x) == 1 and not getattr(x, "unread", ()) for x in (a, b) if isinstance(x, Mapping)
    ):
        return _only_tensor(a), _only_tensor(b), [], is_calibrated
    first, second = (_inventory(x, other) if isinstance(x, Model) else x for x, other in ((a, b), (b, a)))
    return first, second, _metadata_differences(a, b) if len(models) == 2 else [], is_calibrated


def load_sides(*sides: Any) -> list[Any]:
    """A Model for each side that is a path or a hub name."""
    paths = [os.fspath(side) for side in sides if isinstance(side, str | os.PathLike)]
    load: Callable[[Any], Model] = files.load
    if not all(path.lower().endswith((".gguf", *_DUMPS)) for path in paths):
        from .. import models  # only checkpoints need it

        if len(paths) == 2:
            return list(models.load_pair(*sides))
        load = partial(models.load, keep_names=True)
    return [load(side) if isinstance(side, str | os.PathLike) else side for side in sides]


def _only_tensor(x: Any) -> Any:
    if isinstance(x, Model):
        return _lazy_tensor(x, next(iter(x)))
    return next(iter(x.values())) if isinstance(x, Mapping) else x


def _lazy_tensor(model: Model, name: str, kind: str | None = None) -> Any:
    """A LazyTensor if the tensor can be read in parts, or else the tensor itself."""
    stored = model.stored[name]
    layout, read = stored.layout, stored.reader
    if (
        not isinstance(stored, Streamed)
        or layout.type.is_opaque
        or layout.type.name == "c64"
        or not layout.size
    ):
        return model[name]

    def read_values(first: int, count: int) -> Any:
        data = read()(layout.type.nbytes((first,)), layout.type.nbytes((count,)))
        return from_bytes(data, layout.type, (count,), raw=True)

    return LazyTensor(kind or layout.type.numpy_name or layout.type.name, layout.shape, read_values)


def lazy_tensors(model: Model, as_stored: Model) -> Tensors:
    """`model` may be `as_stored` with its FP8 scales applied, which leaves it no more precise than FP8."""
    tensors: Tensors = {}
    for name, tensor in model.stored.items():
        kind = as_stored.stored[name].layout.type
        scaled = None if kind == tensor.layout.type else f"{SCALED}{kind.numpy_name}"
        tensors[name] = partial(_lazy_tensor, model, name, scaled)
    return tensors


def _inventory(model: Model, other: Any) -> Inventory:
    """The tensors of `model` and of the other files in its folder, to be compared with `other`."""
    is_fp8 = any(tensor.layout.type.name in FP8 for tensor in model.stored.values())
    has_same_names = isinstance(other, Mapping) and other.keys() == model.keys()  # and so scales of its own
    tensors = lazy_tensors(with_scales_applied(model) if is_fp8 and not has_same_names else model, model)
    return Inventory(tensors, _add_other_files(tensors, model, other), is_in_files=True)


def _add_other_files(tensors: Tensors, model: Model, other: Any) -> list[str]:
    """Adds dumps, and models that the other folder holds too. Returns the files that are left."""
    theirs = {path.relative_to(other.path) for path in other.unread} if isinstance(other, Model) else set()
    is_folder = isinstance(other, Model) and other.path.is_dir()
    reopen = lru_cache(2)(files.load)  # a folder may hold more files than can be open at once
    unread, read = [], set[Path]()
    for path in model.unread:
        place, suffix = path.relative_to(model.path), path.suffix.lower()
        if path in read:
            continue
        if not (suffix in _DUMPS and is_folder) and not (
            suffix in (".gguf", ".safetensors") and place in theirs
        ):
            unread.append(str(path))
            continue
        opened = reopen(path)
        read.update(file.path for file in opened.files)
        for name in opened:
            full = place.with_suffix("").as_posix()
            if suffix != ".npy" or full in tensors:
                full = f"{place.as_posix()}/{name}"
            tensors[full] = partial(lambda path, name: _lazy_tensor(reopen(path), name), path, name)
    return unread


def _metadata_differences(expected: Model, actual: Model) -> list[MetadataDifference]:
    """Between two GGUFs or two checkpoint folders. Other files say nothing about a network."""
    models = expected, actual
    if all(model.container == "gguf" for model in models):
        a, b = (dict(model.raw_metadata) for model in models)
    elif all(model.container == "safetensors" and read_config(model.path) for model in models):
        a, b = _checkpoint_settings(expected.path, actual.path)
    else:
        return []
    for key in {**a, **b}:  # a vocabulary is slow to decode, and is nearly always the same
        if not (isinstance(a.get(key), Strings) and isinstance(b.get(key), Strings) and a[key] == b[key]):
            for side in (a, b):
                if isinstance(side.get(key), Strings):
                    side[key] = side[key].decode()
    return compare_metadata(a, b)


def _checkpoint_settings(*folders: Path) -> list[dict[str, Any]]:
    """As GGUF metadata where pyquant knows the family, as config.json has several ways to say a thing."""
    from .. import models

    configs = [
        {f"config.{key}": value for key, value in read_config(folder).items() if key not in _ABOUT_SAVING}
        for folder in folders
    ]
    vocabularies = [
        {name: (folder / name).read_bytes() for name in _TOKENIZER_FILES if (folder / name).is_file()}
        for folder in folders
    ]
    tokenizers_differ = all(vocabularies) and vocabularies[0] != vocabularies[1]
    if configs[0] == configs[1] and not tokenizers_differ:
        return configs
    try:
        return [dict(models.load(folder, tokenizer=tokenizers_differ).raw_metadata) for folder in folders]
    except ValueError:
        for config, vocabulary in zip(configs, vocabularies, strict=True) if tokenizers_differ else ():
            config.update(
                {f"tokenizer.{name}": text.decode(errors="replace") for name, text in vocabulary.items()}
            )
        return configs
