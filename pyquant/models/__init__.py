"""Hub checkpoints as the GGUFs that llama.cpp runs, and back: one reversible description for each family."""

from .family import Family
from .hub import locate
from .links import Link, to_parameter
from .networks import UnknownArchitecture, from_config, from_gguf
from .sources import load, load_pair

__all__ = [
    "Family",
    "Link",
    "UnknownArchitecture",
    "from_config",
    "from_gguf",
    "load",
    "load_pair",
    "locate",
    "to_parameter",
]
