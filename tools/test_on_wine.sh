#!/usr/bin/env bash
# Run tests with Windows' Python and wheels under Wine: tools/test_on_wine.sh [pytest's arguments]
# It needs wine (64-bit), micromamba and pip. With no arguments it runs the compiler's, the runtime's and jit's tests.
set -euo pipefail
cd "$(dirname "$0")/.."
home=${AUTODIFF_WINE_DIR:-${TMPDIR:-/tmp}/autodiff-wine}
version=3.12

if [ ! -e "$home/ready" ]; then
    micromamba create --yes --quiet --prefix "$home/python" --platform win-64 --channel conda-forge "python=$version"
    # pip reads markers for the machine that it runs on, so colorama has to be named.
    python3 -m pip install --quiet --upgrade --no-compile --target "$home/python/Lib/site-packages" \
        --platform win_amd64 --python-version $version --only-binary :all: \
        numpy scipy sympy llvmlite bytecode threadpoolctl platformdirs rich pytest hypothesis mpmath pandas tzdata colorama
    rm -f "$home/python/DLLs/_wmi.pyd" # Wine lacks what it calls, and `platform` does without it.
    touch "$home/ready"
fi

# Wine's own C runtime lacks the complex functions that NumPy calls. Microsoft's comes with the Python above.
export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"
export PYTHONPATH=Z:$PWD PYTHONPYCACHEPREFIX=Z:$home/bytecode AUTODIFF_CACHE_DIR=Z:$home/cache
[ -d "$WINEPREFIX" ] || wine winecfg -v win10
[ $# -gt 0 ] || set -- tests/compiler tests/runtime tests/transforms/jit
# Windows' Python cannot start on a Unix file or terminal, but can on pipes.
true | wine "$home/python/python.exe" -m pytest -q -p no:cacheprovider "$@" 2>&1 | cat
