"""The config.json that lies beside a checkpoint's tensors."""

import json
from pathlib import Path
from typing import Any


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's settings, or none if it has no config.json that holds a JSON object.

    Tensors can be read without them, so it is for whoever needs the settings to refuse a damaged file.
    """
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}
