"""The calls that skip cffi: csrc/python/calls.c, a second module in the extension's file (PEP 489)."""

from importlib.machinery import ExtensionFileLoader, ModuleSpec

from .. import _native

_loader = ExtensionFileLoader("pyquant._calls", _native.__file__)
_module = _loader.create_module(ModuleSpec(_loader.name, _loader, origin=_loader.path))

NO_FORMAT = -1
usual_dot, small_linear = _module.dot, _module.linear
