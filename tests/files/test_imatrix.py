import struct

import gguf
import numpy as np
import pytest

import pyquant
from pyquant.files import imatrix

NAME = "blk.0.attn_q.weight"


def test_reads_the_gguf_form(write_with_gguf):
    sums = np.array([[2, 4], [5, 5], [9, 3]], np.float32)
    path = write_with_gguf({"w.in_sum2": sums, "w.counts": np.array([[2], [0], [3]], np.float32)})
    np.testing.assert_array_equal(imatrix.read(path).importance["w"], [[1, 2], [1, 1], [3, 1]])


@pytest.mark.parametrize("ending", [b"", struct.pack("<ii4s", 7, 4, b"text")])
def test_reads_the_older_form(tmp_path, ending):
    (path := tmp_path / "old.dat").write_bytes(struct.pack("<ii1sii2f", 1, 1, b"w", 4, 2, 8, 2) + ending)
    importance, metadata = imatrix.read(path)
    np.testing.assert_array_equal(importance["w"], [[2, 0.5]])
    assert metadata == ({"imatrix.chunk_count": 7, "imatrix.datasets": ["text"]} if ending else {})
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        imatrix.read(path)


def test_writes_what_llama_cpp_asks_for(target):
    imatrix.write(
        target, {"w": ([2, 4], 2)}, datasets=["a"], chunk_count=3, chunk_size=5, metadata={"x": 0.5}
    )
    reader = gguf.GGUFReader(target)
    assert {t.name: t.data.tolist() for t in reader.tensors} == {"w.in_sum2": [[2, 4]], "w.counts": [[2]]}
    keys = ("general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size", "x")
    assert [reader.fields[key].contents() for key in keys] == ["imatrix", ["a"], 3, 5, 0.5]


def test_a_missing_entry_is_reported_before_any_work(model, target, recwarn):
    def progress(done, total):
        assert "no entry for 13 tensors (blk.0.attn_k.weight" in str(recwarn[0].message)

    report = pyquant.quantize_file(model, target, "q4_0", imatrix={NAME: np.ones(256)}, progress=progress)
    assert [name for name, choice in report.tensors.items() if choice.has_importance] == [NAME]


@pytest.mark.parametrize(
    "entries, cause",
    [
        ({"other": np.ones(256)}, "no entry for any"),
        ({NAME: np.ones(255)}, NAME),
        ({NAME: -np.ones(256)}, NAME),
    ],
)
def test_a_matrix_that_does_not_fit_is_refused(model, entries, cause):
    with pytest.raises(ValueError, match=cause):
        pyquant.quantize_file(model, None, "q4_0", imatrix=entries, dry_run=True)


def test_refuses_what_is_no_importance_matrix(model, write_with_gguf):
    one, nan = np.ones(1, np.float32), np.full(1, np.nan, np.float32)
    for tensors, cause in (({"w.in_sum2": one}, "needs both"), ({"w.in_sum2": nan, "w.counts": one}, "NaN")):
        with pytest.raises(ValueError, match=cause):
            imatrix.read(write_with_gguf(tensors))
    with pytest.raises(ValueError, match="no entries"):
        imatrix.read(model)


def test_the_record_holds_no_folders(model, target):
    pyquant.quantize_file(model, target, "q4_0", imatrix=model.with_suffix(".imatrix"))
    assert pyquant.load(target).metadata["quantize.imatrix.file"] == "model.imatrix"
