"""`file.py:function` and `package.module:function`. A file is run once, however many functions come from it."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from autodiff.cli.errors import UsageError


class Loader:
    def __init__(self) -> None:
        self.files: dict[Path, ModuleType] = {}

    def module(self, name: str) -> ModuleType:
        try:
            return self._file(Path(name)) if name.endswith(".py") or "/" in name else self._package(name)
        except SyntaxError as error:
            raise UsageError(f"{error.filename}:{error.lineno} is not valid Python: {error.msg}") from error
        except SystemExit as error:
            raise UsageError(f'{name} exits when imported; put its script under if __name__ == "__main__"') from error

    def function(self, target: str, beside: str = "") -> Callable[..., Any]:
        """The function that `target` names. A bare name is looked for in the module of the target `beside`."""
        place, _, name = target.rpartition(":")
        place = place or beside.rpartition(":")[0]
        if not place or not name or name.endswith(".py"):
            raise UsageError(f"{target} does not name a function; write file.py:function or package.module:function")
        found: Any = self.module(place)
        for attribute in name.split("."):
            if not hasattr(found, attribute):
                raise UsageError(f"{place} has no function {name!r}{_suggestion(found, attribute)}")
            found = getattr(found, attribute)
        if not callable(found):
            raise UsageError(f"{place}:{name} is of type {type(found).__name__}, not a function")
        return found

    def _file(self, given: Path) -> ModuleType:
        path = given.resolve()
        if not path.is_file():
            raise UsageError(f"there is no file {given}")
        if path not in self.files:
            spec = importlib.util.spec_from_file_location(path.stem, path)
            if spec is None or spec.loader is None:
                raise UsageError(f"{given} is not a Python file")
            imported = sys.modules.get(path.stem)
            if imported and getattr(imported, "__file__", None) == str(path):
                return imported
            sys.path.insert(0, str(path.parent))  # As for a script, so that it can import its neighbours.
            self.files[path] = module = importlib.util.module_from_spec(spec)
            sys.modules.setdefault(path.stem, module)
            spec.loader.exec_module(module)
        return self.files[path]

    def _package(self, name: str) -> ModuleType:
        if not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"{name} is neither a .py file nor the name of a module")
        sys.path.insert(0, str(Path.cwd()))
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise UsageError(f"there is no module {name} (the name of a file must end in .py)") from error


def _suggestion(owner: Any, name: str) -> str:
    import difflib

    names = [other for other in dir(owner) if not other.startswith("_") and callable(getattr(owner, other, None))]
    if close := difflib.get_close_matches(name, names, 1):
        return f"; did you mean {close[0]!r}?"
    return f"; it has {', '.join(names[:12])}" if names else ""
