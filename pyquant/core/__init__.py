"""Floor 1, the thin API: validate, then call C."""

from . import tensor as tensor  # first, since its operators and the modules that they call import each other
