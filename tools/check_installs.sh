#!/usr/bin/env bash
# Before a release: install outside the checkout, on each declared Python and with no C compiler on the path, once from
# a wheel with the oldest declared dependencies and once from a git URL with the newest. Needs micromamba, git and uv.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir tools
ln -s "$(command -v git)" "$(command -v uv)" tools/
uv build --quiet --wheel --out-dir . "$project"
wheel=$(echo "$scratch"/*.whl)
cp "$project/examples/fit.py" .
sed -n '/^```python$/,/^```$/{/^```/!p}' "$project/README.md" >readme.py

for version in ${@:-3.11 3.12 3.13 3.14 3.15}; do
    micromamba create --quiet --yes --prefix "$scratch/$version" --channel conda-forge "python=$version" >/dev/null
    for age in oldest newest; do (
        "$version/bin/python" -m venv "$age$version"
        export PATH="$scratch/$age$version/bin:$scratch/tools" AUTODIFF_CACHE_DIR="$scratch/cache-$age$version"
        if [ $age = oldest ]; then
            uv pip install --quiet --only-binary :all: --resolution lowest-direct "$wheel" -r "$project/pyproject.toml"
        else
            pip install --quiet --disable-pip-version-check "git+file://$project"
        fi
        python readme.py
        python fit.py >/dev/null
        gradient-check fit.py:loss --at 1,0.1,1.4,0 --compiled >/dev/null
        gradient-check --expr "sin(x)*y" >/dev/null
        python -c "
from importlib.metadata import files, version
assert {'autodiff/py.typed', 'gradients/py.typed'} <= set(map(str, files('autodiff-tape')))
print('ok: Python $version,', *(f'{name} {version(name)}' for name in ('numpy', 'scipy', 'llvmlite', 'bytecode', 'sympy')))"
    ) done
done
