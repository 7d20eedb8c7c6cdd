"""PYQUANT_CHECK=1. It is read on import, so each test has a process of its own."""

START = """
import numpy as np, pyquant
rng = np.random.default_rng(0)
x = rng.standard_normal((20, 256), np.float32)
w, b = pyquant.quantize(x, "q4_1"), pyquant.quantize(x[0], "q8_0")
"""

GOOD_CALLS = """
for name in pyquant.formats():
    q = pyquant.quantize(x.astype(">f8")[::2], name, importance=np.arange(256))
    q @ x.T, x @ q.T, x @ q[0], pyquant.pack(q) @ x[0], np.asarray(q), q[:0] @ x[0], x[:0] @ q.T
    pyquant.linear(x.astype(np.float16).reshape(4, 5, 256), q, np.ones(10), activation_scale=30)
    pyquant.linear(x=[np.nan] * 256, w=q, activations="float32")
    pyquant.vec_dot(q[0], b), pyquant.vec_dot(q[0], q[1]), pyquant.vec_dot(q[:1], list(x[0]))
pyquant.vec_dot_q4_1(w[0].data.tobytes(), b.data), pyquant.vec_dot_q4_1(b"", b"")
experts, ids = pyquant.quantize(x.reshape(4, 5, 256), "q4_k"), np.array([[0, 3], [3, 1], [2, 2]])
pyquant.linear(x[:3], experts, x[:4, :5], experts=ids)
pyquant.linear(x[:6].reshape(3, 2, 256), experts, experts=ids, activations="float32")
out = np.zeros(x.shape, np.float16)
assert pyquant.dequantize(w, out=out) is out and out.any()
pyquant.quantize(x, "q4_1", out=w), pyquant.quantize(x, "q4_1", out=w.data)
pyquant.linear(x[0], w[0], out=np.zeros((), "f"))
try:
    pyquant.quantize(x * np.nan, "q4_0")
except ValueError:
    print("refused")
"""

# The reference is shown other bytes than the fast path, which is as good as a wrong kernel.
BAD_CALLS = """
import functools
from pyquant.checks.live import checked_call
from pyquant.core.checking import set_checker
def spoiling(function):
    @functools.wraps(function)
    def call(*args, **options):
        if options.get("isa") == "scalar":
            x[0, 3] += 1
            w.data[0, 5] ^= 0xF
        return function(*args, **options)
    return call
set_checker(lambda function, args, options: checked_call(spoiling(function), args, options))
calls = ["pyquant.quantize(x, 'q4_0')", "np.asarray(w)", "w @ x[1]", "x[1:] @ w.T"]
for call in [*calls, "pyquant.vec_dot_q4_1(w[0], b)", "pyquant.pack(w)"]:
    try:
        eval(call)
    except AssertionError as error:
        print(error)
"""


def test_right_results_pass(fresh_python):
    assert fresh_python(START + GOOD_CALLS, PYQUANT_CHECK="1", PYTHONWARNINGS="error") == "refused"


def test_a_mismatch_raises_from_calls_and_operators(best, fresh_python):
    errors = fresh_python(START + BAD_CALLS, PYQUANT_CHECK="1").splitlines()
    names = ["quantize", "dequantize", "linear", "linear", "vec_dot_q4_1", "pack"]
    assert [error.split()[:4] for error in errors] == [["PYQUANT_CHECK:", name, "on", best] for name in names]
    assert "block 0, weight 1: expected" in errors[1]


def test_nothing_is_loaded_when_it_is_off(fresh_python):
    code = "import sys; print('pyquant.checks' in sys.modules)"
    assert fresh_python(START + code, PYQUANT_CHECK="0") == "False"
