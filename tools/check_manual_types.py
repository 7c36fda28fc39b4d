"""Hold the Python blocks of the README and the manual against mypy and pyright: python tools/check_manual_types.py

pyright is the command in the variable PYRIGHT, or else `npx --yes pyright`.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

# What a checker guesses from the source of a library that has no types says nothing about ours.
PYRIGHT_SETTINGS = {
    "extraPaths": [str(ROOT)],
    "useLibraryCodeForTypes": False,
    "reportUnnecessaryTypeIgnoreComment": "error",
}
MYPY_OPTIONS = ["--ignore-missing-imports", "--follow-imports=silent", "--check-untyped-defs"]
MYPY_OPTIONS += ["--warn-unused-ignores"]


def script_of(page: str) -> str:
    """The page with all but its Python blanked, so that line numbers are the page's own."""
    script = ""
    for block in BLOCK.finditer(page):
        script += "\n" * (page.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
            if script := script_of(page.read_text("utf-8")):
                (folder / f"{page.stem.replace('-', '_')}_md.py").write_text(script, "utf-8")
        shutil.copy(ROOT / "tests" / "test_types.py", folder)
        (folder / "pyrightconfig.json").write_text(json.dumps(PYRIGHT_SETTINGS))
        pyright = shlex.split(os.environ.get("PYRIGHT", "npx --yes pyright"))
        commands = [
            [sys.executable, "-m", "mypy", "--config-file=", *MYPY_OPTIONS, *map(str, folder.glob("*.py"))],
            [*pyright, "--project", name, "--pythonpath", sys.executable],
        ]
        return max([subprocess.run(command, cwd=ROOT).returncode for command in commands])


if __name__ == "__main__":
    sys.exit(main())
