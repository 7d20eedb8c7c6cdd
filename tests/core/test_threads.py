"""Threads, forks, many callers and Ctrl-C."""

import _thread
import math
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pyquant import QTensor, dequantize, linear, pack, quantize
from pyquant.core.threads import cgroup_cpus, default_threads


def everything(x, format, **options):
    w = quantize(x, format, **options)
    packed = pack(w, **options)
    results = [w.data, dequantize(w, **options), packed.unpack().data]
    results += [linear(x[0], w, **options), linear(x[:13], packed, **options)]
    results += [linear(x[:2], w, activations="float32", **options)]
    return [result.tobytes() for result in results]


@pytest.mark.parametrize("format", ["q4_0", "q6_k"])
def test_any_number_of_threads_gives_the_same_bits(isa, format, normal):
    x = normal(301, 256)
    expected = everything(x, format, isa=isa, threads=1)
    for threads in (3, 32):
        assert everything(x, format, isa=isa, threads=threads) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="its CPU clocks are too coarse")
def test_the_work_is_split_among_the_threads_asked_for(fresh_python):
    """By whose CPU time it took. On a busy machine the caller does more than its half."""
    code = """
        import time
        import numpy as np, pyquant

        def share_of_other_threads(call, threads):
            process, own = time.process_time(), time.thread_time()
            while (total := time.process_time() - process) < 0.05:
                call(threads=threads)
            return 1 - (time.thread_time() - own) / total

        x = np.ones((2048, 2048), np.float32)
        w = pyquant.quantize(x, "q4_0", threads=1)
        calls = {
            "quantize": lambda **options: pyquant.quantize(x, "q4_0", isa="scalar", **options),
            "dequantize": lambda **options: pyquant.dequantize(w, out=x, isa="scalar", **options),
            "linear": lambda **options: pyquant.linear(x[:256], w, **options),
        }
        for name, call in calls.items():
            assert share_of_other_threads(call, 1) < 0.05, name
            assert any(share_of_other_threads(call, 2) > 0.1 for _ in range(200)), name
    """
    fresh_python(code, OPENBLAS_NUM_THREADS="1")


@pytest.mark.parametrize("threads", [1, 3, 32])
def test_the_first_bad_weight_is_named_whichever_thread_meets_it(threads):
    x = np.zeros((2000, 256), np.float32)
    x[777:, 100] = np.nan
    with pytest.raises(ValueError, match=r"x\[777, 100\]"):
        quantize(x, "q4_0", threads=threads)


def test_many_callers_at_once(normal):
    inputs = [normal(200 + i, 256) for i in range(8)]
    expected = [everything(x, "q4_0", threads=1) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda x: everything(x, "q4_0", threads=3), inputs * 5)) == expected * 5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_child_forked_in_the_middle_of_threaded_work_can_use_threads(fresh_python):
    fresh_python("""
        import os, signal, threading
        import numpy as np, pyquant

        x = np.random.default_rng(0).standard_normal((512, 512))
        work = lambda: pyquant.quantize(x, "q4_0", threads=4).data.tobytes()
        expected, done = work(), threading.Event()

        def keep_working():
            while not done.is_set():
                work()

        threading.Thread(target=keep_working).start()
        statuses = []
        for _ in range(10):
            if os.fork() == 0:
                signal.alarm(300)  # a deadlock must not outlive the test
                os._exit(work() != expected)
            statuses.append(os.wait()[1])
        done.set()
        assert statuses == [0] * 10
    """)


def long_quantize():
    x, out = np.zeros((2**16, 4096), np.float16), np.zeros((2**16, 2304), np.uint8)
    return out, lambda: quantize(x, "q4_0", method="rmse", out=out, threads=1)


def long_dequantize():
    q, out = (
        QTensor(np.zeros(2**22 * 18, np.uint8), "q4_0", (2**15, 4096)),
        np.zeros((2**15, 4096), np.float32),
    )
    q.data[[0, -1]] = 1
    return out, lambda: dequantize(q, out=out, isa="scalar", threads=1)


def long_linear():
    w, out = (
        QTensor(np.zeros(2**17 * 18, np.uint8), "q4_0", (1024, 4096)),
        np.zeros((2**16, 1024), np.float32),
    )
    return out, lambda: linear(np.zeros((2**16, 4096), np.float16), w, np.ones(1024), out=out, threads=1)


@pytest.mark.parametrize("prepare", [long_quantize, long_dequantize, long_linear])
def test_ctrl_c_stops_a_long_call_part_way(prepare):
    out, call = prepare()

    def press_ctrl_c_once_it_has_begun():
        while not out[0].any():
            time.sleep(0.001)
        _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=press_ctrl_c_once_it_has_begun, daemon=True).start()
        call()
    assert not out[-1].any()


def test_the_pauses_for_ctrl_c_change_no_result(normal, rng):
    """The scalar reference is slow enough to need them at these sizes."""
    x, importance = normal(2, 1400, 256), rng.gamma(1, 1, (2, 256))
    for options in ({"method": "rmse"}, {"importance": importance}):
        w = quantize(x, "q4_0", isa="scalar", threads=1, **options)
        assert_array_equal(w[:, -9:].data, quantize(x[:, -9:], "q4_0", **options).data)
    y = linear(x[0, :40], w[0], isa="scalar", threads=1)
    assert_array_equal(y[-2:], linear(x[0, 38:40], w[0], isa="scalar"))
    x[1, -1, 5] = np.inf
    with pytest.raises(ValueError, match=r"x\[1, 1399, 5\]"):
        quantize(x, "q4_0", importance=importance, isa="scalar", threads=1)


@pytest.mark.parametrize(("threads", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError)])
def test_a_wrong_number_of_threads_is_refused(threads, error):
    with pytest.raises(error, match="threads"):
        quantize(np.zeros(32), "q4_0", threads=threads)


def test_the_default_follows_the_variable(fresh_python):
    code = "from pyquant.core.threads import default_threads; print(default_threads())"
    assert fresh_python(code, PYQUANT_NUM_THREADS="5") == "5"
    with pytest.raises(AssertionError, match="ValueError: PYQUANT_NUM_THREADS must be"):
        fresh_python(code, PYQUANT_NUM_THREADS="many")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity here")
def test_the_default_follows_affinity(monkeypatch):
    monkeypatch.delenv("PYQUANT_NUM_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert default_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/outside/the/container", {"cpu.max": "300000 100000"}, 3),
        (
            "5:memory:/a\n4:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": 50, "cpu/a/cpu.cfs_period_us": 100},
            0.5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, cpus):
    (tmp_path / "membership").write_text(membership)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_cpus(tmp_path / "membership", tmp_path) == cpus


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinity")
def test_the_pool_follows_the_callers_affinity_and_never_changes_it(fresh_python):
    fresh_python("""
        import os
        import numpy as np, pyquant

        tasks = lambda: set(map(int, os.listdir("/proc/self/task")))
        x, allowed, before = np.ones((512, 512)), os.sched_getaffinity(0), tasks()
        for cpus in allowed, {min(allowed)}, {max(allowed)}:
            os.sched_setaffinity(0, cpus)
            pyquant.quantize(x, "q4_0", threads=3)
            masks = [os.sched_getaffinity(task) for task in tasks() - before]
            assert os.sched_getaffinity(0) == cpus and len(masks) == 2
            assert all(mask <= cpus and len(mask) >= len(cpus) - 1 for mask in masks)
    """)
