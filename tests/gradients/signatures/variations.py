"""A call with one thing changed: an option, taken from the function's signature and its docs, or the data."""

import contextlib
import inspect
import re

import numpy as np

from gradients.traced import map_nested

from .calls import Varied, leaves

UNKNOWN = "no such choice"

_NUMBERS = [0, 1, 2, 3, -1, 0.3, 1.5, np.inf, np.nan]
_BY_NAME = {
    "axis": [None, 0, 1, -1, (0,), (1, 0)],
    "axes": [None, 0, (0,), (-1,), (1, 0), [0, 1]],
    "dtype": [np.float32, np.float64, np.complex128, np.int64],
    "output": [np.float32, np.int32],
    "order": ["C", "F", "A", "K", "f", 0, 1, 2, 3, 5],
    "select_range": [(0, 1), (1.0, 6.0)],
    "subset_by_index": [(0, 1)],
    "subset_by_value": [(-np.inf, 7.0)],
    "range": [(-1, 1), [(-1, 1), (-1, 1)]],
    "bbox": [[-1.0, 9.0]],
    "s": [0, 0.5, (3, 2), (-1, 4)],
    "t": [[2.0]],
}
_UNLISTED = {"pdist": ["p", "w", "V", "VI"], "cdist": ["p", "w"], "pad": ["stat_length", "constant_values"]}
_OF_UFUNCS = ["dtype", "order", "out"]
_LEFT_OUT = {"like", "device", "workers", "plan", "rng", "seed", "xp"}


_PERIODIC = re.compile(r"(a?round|fix|modf|unwrap|sinc|(sin|cos|tan|cot)dg|fresnel|ellip[ek]inc)$")
_UNSAFE = re.compile(
    r"(affine_transform|shift|zoom|rotate) (NaN|.*infinity|huge|large|a zero) of [^0]"
    r"|(pinv|cond|polyfit|logm|fractional_matrix_power) (.*infinity|huge|tiny)"
    r"|(_nc[ftx]|nc[ft]dtr|chndtr|_invgauss|hyp1f1|hyperu|lpmv)\w* (tiny|small|huge|large|.*infinity|a zero)"
    r"|co\w+2d no rows"
)


def is_rough(call):
    """Whether the steps of a finite difference would span many of the function's periods."""
    return call.change.startswith(("large", "huge")) and _PERIODIC.match(getattr(call.function, "__name__", ""))


def is_safe(call):
    """False for the calls on which the library itself hangs or crashes the process."""
    return not _UNSAFE.match(f"{getattr(call.function, '__name__', '')} {call.change}")


def _choices(function, name):
    """The quoted words in the docs of a parameter."""
    docs = inspect.getdoc(function) or ""
    block = re.search(rf"^(?:\w+, )*{name}(?:, \w+)* ?:.*\n(?:(?: .*)?\n)*", docs, re.MULTILINE)
    return list(dict.fromkeys(re.findall(r"""['"]([\w][\w -]{0,24})['"]""", block[0]))) if block else []


def _candidates(function, name, current, data):
    if name == "where":
        return [np.arange(data.size).reshape(data.shape) % 3 > 0, False]
    if name == "out":
        return ["like the result"]
    words = [] if type(current) in (int, float) else _choices(function, name) or [current] * isinstance(current, str)
    if words:
        words = [*words, *[word.upper() for word in words[:3]], UNKNOWN]
    if isinstance(current, bool):
        return [not current, np.bool_(current), np.bool_(not current), int(not current), *words]
    numbers = _BY_NAME.get(name, _NUMBERS)
    typed = [np.asarray(x)[()] for x in [current, *numbers] if type(x) in (int, float)]
    if name in _BY_NAME or isinstance(current, str):
        return [*words, *_BY_NAME.get(name, []), *typed[:3]]
    vectors = [np.linspace(0.5, 2, size) for size in dict.fromkeys([*data.shape, data.size])]
    arrays = [*map(Varied, vectors), *[np.where(np.arange(len(x)) == 1, 0, x) for x in vectors]]
    return [*words, None, *numbers, *typed[::2], Varied(0.7), *(arrays if current is None else [])]


def _parameters(function):
    if isinstance(function, np.ufunc):
        return {}, dict.fromkeys(_OF_UFUNCS)
    try:
        every = inspect.signature(function).parameters.values()
    except ValueError:  # Older NumPys have no signatures for their compiled functions.
        return {}, {}
    positional = {}
    for p in every:
        if p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
            break
        positional[p.name] = p
    named = {p.name: p.default for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return positional, named | dict.fromkeys(_UNLISTED.get(getattr(function, "__name__", ""), ()))


def with_options(call):
    positional, named = _parameters(call.function)
    given = dict(zip(positional, call.args)) | call.kwargs
    data = np.asarray(next((x.value for x in leaves(call.args) if type(x) is Varied), 0.0))
    for name, default in named.items():
        current = given.get(name, None if default is np._NoValue else default)
        current = False if name == "keepdims" and current is None else current
        if name in _LEFT_OUT or any(type(x) is Varied and np.ndim(x.value) for x in leaves(current)):
            continue
        for value in _candidates(call.function, name, current, data):
            if name in list(positional)[: len(call.args)]:
                args = tuple(value if at == name else x for at, x in zip([*positional, *[""] * 9], call.args))
                yield call._replace(args=args, change=name)
            else:
                yield call._replace(kwargs=call.kwargs | {name: value}, change=name)
    if len(call.args) <= len(positional):
        fixed = sum(p.kind is p.POSITIONAL_ONLY for p in positional.values())
        yield call._replace(args=call.args[:fixed], kwargs=dict(list(given.items())[fixed:]), change="by keyword")
        rest = [given.get(name, p.default) for name, p in positional.items()]
        others = {name: x for name, x in call.kwargs.items() if name not in positional}
        yield call._replace(args=tuple(rest), kwargs=others, change="by position")


def _with_entry(value):
    def change(x):
        x = np.array(x)
        x.flat[x.size // 2] = value
        return x[()]

    return change


def _arrays_only(change):
    return lambda x: change(x) if np.ndim(x) else x


_DATA = {
    "NaN": _with_entry(np.nan),
    "infinity": _with_entry(np.inf),
    "minus infinity": _with_entry(-np.inf),
    "a zero": _with_entry(0),
    "negated": np.negative,
    "large": _arrays_only(lambda x: x * 1e9),
    "small": _arrays_only(lambda x: x * 1e-9),
    "huge": _arrays_only(lambda x: x * 1e60),
    "tiny": _arrays_only(lambda x: x * 1e-60),
    "reversed": _arrays_only(lambda x: x[::-1]),
    "in columns": _arrays_only(np.asfortranarray),
    "single": lambda x: x.astype(np.float32),
    "complex": lambda x: x * (1 + 0.2j),
    "a batch": lambda x: np.stack([x, x * 1.1]),
    "one row": _arrays_only(lambda x: x[:1]),
    "no rows": _arrays_only(lambda x: x[:0]),
    "a number": lambda x: x.flat[0],
}
_CONSTANTS = {"a list": np.ndarray.tolist, "integers": lambda x: np.ceil(x).astype(int)}


def _replaced(call, places, change, label):
    count = iter(range(10**6))

    def replace(x):
        return change(np.asarray(x.value)) if type(x) is Varied and next(count) in places else x

    return call._replace(args=map_nested(replace, call.args), kwargs=map_nested(replace, call.kwargs), change=label)


def with_data(call):
    count = sum(type(x) is Varied for x in leaves((call.args, call.kwargs)))
    for places in [(at,) for at in range(min(count, 4))] + [range(count)] * (count > 1):
        label = f"of {places[0]}" if len(places) == 1 else "of all"
        for name, change in _DATA.items():
            with contextlib.suppress(IndexError):
                yield _replaced(call, places, lambda x, change=change: Varied(change(x)), f"{name} {label}")
        for name, change in _CONSTANTS.items() if len(places) < count else ():
            yield _replaced(call, places, change, f"{name} {label}")
