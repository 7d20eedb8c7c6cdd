import pytest
from threadpoolctl import threadpool_limits

from bench import ggml
from bench.peer import library


@pytest.fixture(scope="session")
def peer():
    if not library("native").exists():
        pytest.skip("build ggml with `python -m bench.peer`")
    return ggml.load()


@pytest.fixture(autouse=True)
def one_blas_thread():
    with threadpool_limits(1):
        yield
