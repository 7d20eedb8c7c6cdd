"""The verifier passes good kernels, and says exactly what is wrong with bad ones."""

import itertools
import json
import os
import re
import shlex
import signal
import threading
import time
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest

import pyquant
from pyquant._native import ffi, lib
from pyquant.checks import child, codec_cases, inputs, model
from pyquant.checks.judge import Bound, sum_of_terms
from pyquant.checks.kernels import ANY_FORMAT, OPERATIONS, Kernel
from pyquant.cli import main
from pyquant.core.registry import ALL_ISAS, FORMATS, UNAVAILABLE


def failures(report):
    return {(r.isa, str(r.kernel)): r.failure.problem for r in report.failures}


def test_every_kernel_passes():
    report = pyquant.verify(quick=True, seed=5)
    assert report.ok, report
    checked = {(r.isa, *r.kernel) for r in report.results}
    assert len(checked) == len(report.results)
    for isa, format, operation in itertools.product(ALL_ISAS, FORMATS, OPERATIONS):
        assert checked & {(isa, format, operation), (isa, ANY_FORMAT, operation)}
    assert {r.isa for r in report.results if r.status == "not runnable"} == set(UNAVAILABLE)
    assert {r.status for r in report.results if r.isa == "scalar"} == {"passed"}


@pytest.mark.parametrize("name", [n for n in FORMATS if hasattr(gguf.quants, n.upper())])
def test_the_numpy_decoding_agrees_with_the_gguf_package(name):
    data = inputs.finite_blocks(np.random.default_rng(0), FORMATS[name], 5, 3)
    expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(model.decode(name, data), expected)


@pytest.mark.parametrize("name", ["q2_0", "q4_1", "q2_k", "iq4_xs"])
def test_few_quantize_cases_end_in_a_refusal(name):
    """A refusal hides the bytes, so only the cases that are meant to may have one."""
    with np.errstate(all="ignore"):
        cases = list(codec_cases.quantize(np.random.default_rng(0), FORMATS[name]))
    refused = [case for case in cases if case.reference.ndim == 0]
    assert 4 <= len(refused) < len(cases) / 3
    assert not any(case.threaded for case in refused)


def flip_a_code(bad, format, rule, x, dtype, rows, columns, out, threads):
    if rows * columns >= 96:
        ffi.cast("uint8_t *", out)[2 * 18 + 2 + 5] ^= 0x10
    return bad


def test_a_failure_names_the_field_and_its_command_reproduces_it(best, sabotage, capsys):
    sabotage(best, "pq_quantize", flip_a_code)
    report = pyquant.verify(formats="q4_0", operations=["quantize", "dequantize"], seed=3)
    (failure,) = report.failures
    assert not report.ok and not report
    assert failure.message.startswith(f"quantize q4_0 on {best}: block 2, code 21: expected ")
    assert main(shlex.split(failure.message.splitlines()[-1])[1:]) == 1
    assert failure.message in capsys.readouterr().out


@pytest.mark.parametrize("crashes", [False, True])
def test_a_failure_of_linear_names_its_microkernels(best, sabotage, crashes):
    def harm(done, w, x, dtype, tokens, activations, scale, bias, y, threads):
        if crashes:
            os.abort()
        ffi.cast("float *", y)[0] = np.inf
        return done

    sabotage(best, "pq_linear", harm)
    (failure,) = pyquant.verify(isas=best, formats="q4_0", operations="linear").failures
    assert re.search(rf"run by pq_\w+_\d+x\d+_q4_0_{best}\b", failure.message)


def read_past(_, format, data, blocks, *rest):
    return data[blocks * 18]


def read_before(_, format, data, *rest):
    return data[-1]


def write_past(_, format, data, blocks, out, *rest):
    if int(ffi.cast("uintptr_t", out)) % 4096 == 0:  # so that no guard page stops it
        out[blocks * 32 * (8 if rest[0] == 3 else 4 if rest[0] == 0 else 2)] = b"\0"


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (read_past, "it crashed with"),
        (read_before, "it crashed with"),
        (write_past, "it wrote after its output"),
        (lambda *_: os.kill(os.getpid(), signal.SIGILL), "an illegal instruction"),
    ],
)
def test_a_crash_is_one_kernels_failure(best, sabotage, harm, problem):
    sabotage(best, "pq_dequantize", harm)
    report = pyquant.verify(formats="q4_0", operations=["dequantize", "dot_q8_0"])
    assert list(failures(report)) == [(best, "dequantize q4_0")]
    assert problem in report.failures[0].message


def test_the_run_goes_on_after_a_crash(best, sabotage):
    def harm(result, a, b):
        return os.abort() if a.format == 0 else result * 1.001

    sabotage(best, "pq_dot", harm)
    found = failures(pyquant.verify(formats=["q4_0", "q8_0"], operations="dot_q8_0"))
    assert found.pop((best, "dot_q8_0 q4_0")) == "it crashed with SIGABRT"
    assert found.pop((best, "dot_q8_0 q8_0")).startswith("sum: expected")
    assert not found


@pytest.mark.parametrize("tail", range(0, 512, 32))
def test_a_dot_that_drops_one_tail_of_long_rows_is_caught(best, sabotage, tail):
    def stop_early(result, a, b):
        if a.columns > 2048 and a.columns % 512 == tail:
            a.columns -= 32
            return lib.pq_dot_float(ALL_ISAS.index(best), a, b)
        return result

    sabotage(best, "pq_dot_float", stop_early)
    assert not pyquant.verify(isas=best, formats="q4_0", operations="dot_float", seed=tail).ok


def test_long_rows_vary_with_the_seed():
    first, second = (inputs.long_lengths(np.random.default_rng(seed), 32) for seed in (0, 1))
    assert set(first) != set(second)


def test_ctrl_c_does_not_wait_for_the_children(best, sabotage):
    sabotage(best, "pq_dot_float", lambda *_: time.sleep(600))
    main_thread = threading.main_thread().ident
    with pytest.raises(KeyboardInterrupt):
        pyquant.verify(
            operations="dot_float",
            progress=lambda done, total: done or signal.pthread_kill(main_thread, signal.SIGINT),
        )


def test_a_hang_is_a_failure(best, sabotage, monkeypatch):
    monkeypatch.setattr(child, "SILENCE_LIMIT", 1)
    sabotage(best, "pq_dot_float", lambda *_: time.sleep(600))
    report = pyquant.verify(isas=best, formats="q4_0", operations="dot_float")
    assert failures(report) == {(best, "dot_float q4_0"): "it hung for 1 s"}


def test_the_reference_is_checked_too(sabotage):
    sabotage("scalar", "pq_quantize", flip_a_code)
    assert "CRC-32" in repr(pyquant.verify(isas="scalar", formats="q4_0", operations="quantize"))
    sabotage("scalar", "pq_dot", lambda result, a, b: -result)
    assert not pyquant.verify(isas="scalar", formats="q6_k", operations="dot_self").ok


def test_nothing_passes_without_a_reference(best, sabotage):
    sabotage("scalar", "pq_dot", lambda *_: os.abort())
    found = failures(pyquant.verify(isas=best, formats="q4_0", operations="dot_q8_0"))
    assert found[best, "dot_q8_0 q4_0"].startswith("there is no reference")


def test_the_child_that_windows_and_macos_start(monkeypatch):
    monkeypatch.setattr(child, "_start", child._spawn)
    seen = []
    assert pyquant.verify(formats="q4_0", operations="pack", progress=lambda *step: seen.append(step)).ok
    assert seen == [(0, 1)]


@pytest.mark.parametrize(
    ("total", "expected", "actual", "agree"),
    [
        (1, 0.5, 0.5 + 19 * 2**-24, True),
        (1, 0.5, 0.5 + 21 * 2**-24, False),
        (1, 0.5, np.nan, False),
        (np.nan, np.nan, 0, False),
        (np.inf, np.nan, np.inf, True),
        (1e39, 1, np.inf, True),
    ],
)
def test_the_bound(total, expected, actual, agree):
    with np.errstate(invalid="ignore"):
        problem = Bound.of(np.array([[total]]), 32, False).judge(np.array([[expected]]), np.array([[actual]]))
    assert (problem is None) == agree


def test_a_huge_scale_may_overflow_before_a_tiny_one_brings_it_back():
    total = sum_of_terms(np.array([[1e-40]], np.float32), np.array([[2.0**113], [2.0**114]]))
    assert np.isinf(Bound.of(total, 32, False).allowed).tolist() == [[False, True]]


def test_require_fails_on_an_isa_that_did_not_run(best, capsys):
    few, absent = ["--format", "q4_0", "--op", "dot_q8_0,linear", "--quick"], next(iter(UNAVAILABLE))
    assert main(["verify", *few, "--require", f"{best},scalar"]) == 0
    assert main(["verify", *few, "--require", absent]) == 1
    assert f"{absent} is required, but did not run" in capsys.readouterr().out
    assert main(["verify", *few, "--require", best, "--isa", "scalar"]) == 1


def test_a_partial_build_shows(best, monkeypatch, capsys):
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["partial"] is False
    owner = Kernel.owner
    monkeypatch.setattr(Kernel, "owner", lambda k, isa: "scalar" if k.format == "q4_k" else owner(k, isa))
    for formats in ("q4_k", "q4_0,q4_k"):
        options = ["--isa", best, "--format", formats, "--op", "dot_q8_0,convert", "--quick"]
        assert main(["verify", *options, "--require", best]) == 1
        assert "this build leaves q4_k to the scalar reference" in capsys.readouterr().out
    assert main(["info"]) == 0
    assert "This build is partial: it has no vector kernels for q4_k\n" in capsys.readouterr().out


def test_the_reports_agree(best, sabotage, tmp_path, capsys):
    sabotage(best, "pq_quantize", flip_a_code)
    junit, markdown = tmp_path / "junit.xml", tmp_path / "summary.md"
    markdown.write_text("earlier\n")
    words = ["--format", "Q4_0", "--op", "quantize,pack", "--junit", str(junit), "--markdown", str(markdown)]
    assert main(["verify", "--json", *words]) == 1
    report = json.loads(capsys.readouterr().out)
    (failed,) = [result for result in report["results"] if result["status"] == "failed"]
    suite = ElementTree.parse(junit).getroot()
    assert (suite.get("tests"), suite.get("failures")) == (str(len(report["results"])), "1")
    assert suite.find("*/failure").text == failed["message"]
    text = markdown.read_text()
    assert text.startswith("earlier\n") and "| FAILED |" in text and failed["message"] in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--isa", "mmx"], "unknown ISA 'mmx'; choose from"),
        (["--require", "mmx"], "unknown ISA 'mmx'; choose from"),
        (["--isa", next(iter(UNAVAILABLE))], "nothing to check"),
        (["--format", "q9"], "unknown format"),
        (["--op", "add"], "unknown operation"),
        (["--repeat", "0"], "repeat 1 or more"),
        (["--seed", "-1"], "seed must be 0 or more"),
    ],
)
def test_bad_options(words, message, capsys):
    assert main(["verify", *words]) == 2
    assert message in capsys.readouterr().err


def test_an_empty_filter_is_not_a_pass():
    with pytest.raises(ValueError, match="no format was named"):
        pyquant.verify(formats=[])
