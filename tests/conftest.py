import os

import pytest

# The tests' matrices are tiny, and the spinning threads of two BLAS libraries would starve the other test processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("AUTODIFF_FULL_TRACEBACK", "1")
# An error in the tracer fails the test, where a user's call would go on to the tape.
os.environ.setdefault("AUTODIFF_STRICT", "1")


@pytest.fixture(autouse=True, scope="session")
def private_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["AUTODIFF_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
