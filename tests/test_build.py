"""setup.py, mostly on a few lines of C laid out as csrc is."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SETUP = Path(__file__).parents[1] / "setup.py"
FOLDER, ISA = ("x86", "avx") if platform.machine().lower() in ("x86_64", "amd64") else ("arm", "neon")
SOURCES = {
    "pyquant.h": "int answer(void);\n",
    "answer.c": '#include "pyquant.h"\nint unit(void);\nint answer(void) { return unit(); }\n',
    "vector/units/unit.c": "#include PQ_ISA_HEADER\nint unit(void) { return VALUE; }\n",
    f"{FOLDER}/{ISA}.h": '#include "deep.h"\n',
    f"{FOLDER}/deep.h": "#ifndef VALUE\n#define VALUE 1\n#endif\n",
}


@pytest.fixture
def tree(tmp_path):
    shutil.copy(SETUP, tmp_path)
    (tmp_path / "pyquant").mkdir()
    (tmp_path / "pyquant/__init__.py").touch()
    (tmp_path / "setup.cfg").write_text("[options]\npackages = pyquant\n")
    for name, text in SOURCES.items():
        (tmp_path / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "csrc" / name).write_text(text)
    return tmp_path


def build(tree, flags=""):
    """What the built code answers, and the sources that were compiled for it."""

    def objects():
        return {(path.name, path.stat().st_mtime_ns) for path in tree.glob("build/objects/*.o*")}

    before = objects()
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--only-isas", ISA]
    subprocess.run(command, cwd=tree, env=os.environ | {"PYQUANT_CFLAGS": flags}, check=True)
    ask = "import sys; sys.path.insert(0, '.'); from pyquant._native import lib; print(lib.answer())"
    answer = int(subprocess.check_output([sys.executable, "-c", ask], cwd=tree))
    return answer, {name.split("-")[-3] for name, _ in objects() - before} - {"probe"}


def test_only_what_changed_is_compiled(tree):
    assert build(tree) == (1, {"answer", "unit", "bindings"})
    assert build(tree) == (1, set())
    (tree / "csrc" / FOLDER / "deep.h").write_text(SOURCES[f"{FOLDER}/deep.h"].replace("1", "2"))
    assert build(tree) == (2, {"unit"})
    assert build(tree, "-DVALUE=3") == (3, {"answer", "unit"})


@pytest.mark.skipif(not shutil.which("cc"), reason="needs gcc or clang")
def test_a_format_that_breaks_a_limit_does_not_compile(tmp_path):
    """One scale for 256 weights would overflow the plain quantizers' buffers."""
    shutil.copytree(SETUP.with_name("csrc"), tmp_path, dirs_exist_ok=True)
    command, formats = ["cc", "-O1", "-I.", "-c", "limits.c"], tmp_path / "formats.h"
    subprocess.run(command, cwd=tmp_path, check=True)
    sound, broken = ".size = 64, .bytes = 18, .group = 64", ".size = 256, .bytes = 66, .group = 256"
    formats.write_text(formats.read_text().replace(sound, broken))
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "a format breaks a limit" in done.stderr


@pytest.mark.parametrize(
    ("name", "archflags", "folders"),
    [
        ("macosx-10.13-universal2", "", ["x86", "arm"]),
        ("macosx-10.13-universal2", "-arch arm64", ["arm"]),
        ("macosx-11.0-arm64", "-arch x86_64", ["x86"]),
        ("macosx-11.0-arm64", "-arch arm64 -arch x86_64", ["x86", "arm"]),
        ("linux-aarch64", "-arch x86_64", ["arm"]),
    ],
)
def test_archflags_chooses_the_slices_on_macos(monkeypatch, name, archflags, folders):
    monkeypatch.setenv("ARCHFLAGS", archflags)
    assert runpy.run_path(str(SETUP))["target_folders"](name) == folders
