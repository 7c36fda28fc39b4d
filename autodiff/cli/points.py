"""Points from the command line and from files. Nothing is unpickled, and nothing is evaluated."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from autodiff.cli.errors import UsageError
from autodiff.cli.sheets import number, read_sheet


def read_point(words: list[str], names: Collection[str] = (), decimal: str | None = None) -> Any:
    """What one `--at` gives: a number, an array, or a dict of them. A CSV file labelled with `names` gives a dict."""
    text = " ".join(word.strip() for word in words)
    if text.startswith(("[", "{")):
        return _from_json(text, "--at")
    cells = [cell for cell in re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text)) if cell]
    labels, _, values = zip(*(cell.rpartition("=") for cell in cells)) if cells else ((), (), ("",))
    numbers = [number(value) for value in values]
    if None in numbers:
        if re.search(r"\.[A-Za-z]+$|/", text) or os.path.exists(text):
            return _read_file(Path(text), names, decimal)
        raise UsageError(f"--at: {values[numbers.index(None)]!r} is neither a number nor a file")
    if not any(labels):
        return np.array(numbers) if len(numbers) > 1 or text.endswith(",") else numbers[0]
    if not all(labels) or len(set(labels)) < len(labels):
        raise UsageError("--at: give each number a name of its own, as in x=1,y=2, or none a name")
    return dict(zip(labels, numbers))


def _read_file(path: Path, names: Collection[str], decimal: str | None) -> Any:
    kind = path.suffix.lower()
    if kind in (".pkl", ".pickle", ".pt", ".pth", ".xlsx", ".xls", ".ods", ".mat"):
        raise UsageError(f"{path}: {kind} files are not read; save the point as .npy, .npz, .json or .csv")
    try:
        if kind in (".npy", ".npz"):
            return _from_numpy(path)
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f'{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")') from error
    return _from_json(text, str(path)) if kind == ".json" else read_sheet(text, str(path), names, decimal)


def _from_numpy(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # Damage may show in the archive, the compression, the header's syntax or its shape.
            pickled = "Object arrays" in str(error)
            cause = "holds Python objects, which are never unpickled" if pickled else "is not a whole NumPy file"
            raise UsageError(f"{path} {cause}; save arrays of numbers with np.save or np.savez") from error
    for name, array in arrays.items():
        if np.asarray(array).dtype.kind not in "biufc":
            raise UsageError(f"{path}: {name} has dtype {np.asarray(array).dtype}, not a type of number")
    return arrays["arr_0"] if list(arrays) == ["arr_0"] else arrays


def _from_json(text: str, source: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise UsageError(f"{source}: a key is repeated among {[key for key, _ in pairs]}")
        return dict(pairs)

    def convert(node: Any, where: str) -> Any:
        if isinstance(node, dict):
            return {key: convert(part, f"{where}[{key!r}]") for key, part in node.items()}
        if isinstance(node, list):
            parts = [convert(part, f"{where}[{at}]") for at, part in enumerate(node)]
            regular = not any(isinstance(part, dict | list) for part in parts) and len(set(map(np.shape, parts))) < 2
            return np.array(parts) if regular else parts
        if not isinstance(node, float):
            raise UsageError(f"{source}: {where} is {json.dumps(node):.40}, not a number")
        return node

    try:
        return convert(json.loads(text, parse_int=float, object_pairs_hook=unique), "point")
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{source} is not valid JSON: {error.msg}, line {error.lineno} column {error.colno}"
        ) from error
    except RecursionError as error:
        raise UsageError(f"{source} is nested too deeply") from error
