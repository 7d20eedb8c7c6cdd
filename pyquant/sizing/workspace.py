"""Where a long job keeps its work, so that it can resume: in the user's cache, and private to them."""

import atexit
import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from ..files import Model
from ..version import __version__

_KEPT_SECONDS = 14 * 24 * 3600


def digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def folder_for(model: Model, *settings: object) -> Path:
    """The same folder as long as the model's files and the settings stay the same. Old ones are deleted."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pyquant", "calibration")
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # as in a container with no home, where a run can do all but resume
        atexit.register(shutil.rmtree, root := Path(tempfile.mkdtemp()), ignore_errors=True)
    stats = [(file.path.resolve(), file.path.stat()) for file in model.files]
    files = [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    architecture = f"{model.raw_metadata['general.architecture']}."
    network = {key: value for key, value in model.raw_metadata.items() if key.startswith(architecture)}
    folder = root / digest(__version__, files or os.urandom(16), network, *settings)
    folder.mkdir(exist_ok=True)
    folder.touch()
    for other in root.iterdir():
        if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
    return folder
