"""What importing pyquant costs, and which of its parts may import which."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

from pyquant import _native, formats

PACKAGE = Path(__file__).parents[1] / "pyquant"
LAYERS = {
    "_native": 0,
    "version": 0,
    "core": 1,
    "plotting": 1,
    "gptq": 2,
    "api": 3,
    "analysis": 4,
    "checks": 4,
    "files": 5,
    "models": 6,
    "quantizing": 7,
    "testing": 8,
    "sizing": 8,
    "torch": 9,
    "cli": 10,
    "__main__": 11,
}


def test_importing_loads_numpy_and_cffi_alone(fresh_python):
    loaded = fresh_python("""
        import sys, numpy
        before = set(sys.modules)
        import pyquant
        pyquant.quantize(numpy.ones((2, 32)), "q4_0") @ numpy.ones(32)
        new = set(sys.modules) - before
        print(*(name for name in new if name.split(".")[0] not in sys.stdlib_module_names))
    """).split()
    allowed = r"_cffi_backend|numpy\..*|pyquant(\.(api|core|_native|_calls|version).*)?"
    assert "pyquant" in loaded and [name for name in loaded if not re.fullmatch(allowed, name)] == []


def imports(path):
    """The full name of everything that a file imports, inside functions too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_from_below():
    upward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("pyquant.")} - {own}
        upward += [f"{path} imports {part}" for part in used if LAYERS.get(part, 99) >= LAYERS[own]]
    assert upward == []


def test_no_openmp_runtime_is_linked():
    """A second one, beside torch's, hangs after a fork or aborts."""
    assert not re.search(rb"(?i)lib[gi]?omp|vcomp\d", Path(_native.__file__).read_bytes())


@pytest.mark.parametrize("first", ["torch", "pyquant"])
def test_threads_work_beside_torch_whichever_is_imported_first(fresh_python, first):
    if not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    fresh_python(f"""
        import {first}, torch, pyquant

        x = torch.ones(256, 256)
        for _ in range(2):
            assert (pyquant.linear(x, pyquant.quantize(x, "q4_0", threads=2), threads=2).round() == 256).all()
            assert (x @ x == 256).all()
    """)


def test_type_checkers_see_the_dot_of_every_format():
    declared = re.findall(r"vec_dot_(\w+) =", (PACKAGE / "__init__.py").read_text())
    assert sorted(declared) == sorted(formats())
