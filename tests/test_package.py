import subprocess
import sys

import autodiff as ad


def test_importing_loads_nothing_heavy():
    script = "import sys, autodiff; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scipy", "sympy", "llvmlite", "bytecode", "rich", "dask", "autodiff.compiler"} & set(loaded)


def test_every_public_name_exists_and_is_documented():
    assert [name for name in ad.__all__ if not getattr(ad, name).__doc__] == []
