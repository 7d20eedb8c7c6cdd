# The compiled extension: csrc/pyquant.h declares what `lib` holds.
from typing import Any

ffi: Any
lib: Any
