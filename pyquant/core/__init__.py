"""The lowest layer, the thin API: validate, then call C."""
