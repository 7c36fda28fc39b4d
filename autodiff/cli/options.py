"""The command line. argparse parses it, since importing Typer would cost more than a small check does."""

import argparse
import math
import re
from collections.abc import Sequence

from autodiff import __version__

EXAMPLES = """\
examples:
  gradient-check model.py:loss --at point.npy                     our tape's gradient of loss
  gradient-check model.py:loss --grad model.py:dloss --at 1,2,3   a hand-written gradient
  gradient-check pkg.model:loss --shape 3,4 --bounds 0 1 --seed 7 at a random point
  gradient-check model.py:loss --at w.csv --at data.npy           loss(w, data), in w
  gradient-check model.py:residuals --jacobian --at 1,2 --html report.html
  gradient-check net.py:loss --grad torch --at weights.npz        PyTorch's own gradient
  gradient-check --expr "sin(x)*y" --at x=1,y=2                   our tape against SymPy
  gradient-check --ops my_rules.py --junit ops.xml                every rule, yours included

exit status: 0 pass, 1 fail, 2 usage, 3 inconclusive"""


def _shape(text: str) -> tuple[int, ...]:
    sizes = [size for size in re.split(r"[x,\s]+", text.strip("()[] ")) if size]
    if not all(size.isdecimal() and int(size) for size in sizes) or math.prod(map(int, sizes)) > 10**8:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 5 or 3,4, with at most 1e8 entries")
    return tuple(map(int, sizes))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a whole number of 0 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradient-check",
        usage="%(prog)s (TARGET | --expr FORMULA | --ops) [options]",
        description="Check a gradient against the values of its function. There is no tolerance to choose.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    add = parser.add_argument_group("what to check").add_argument
    add("target", nargs="?", metavar="TARGET", help="file.py:function or package.module:function")
    add("--expr", metavar="FORMULA", help="a formula of up to 500 characters; it is never run as Python")
    add("--ops", action="store_true", help="every rule in the table, after importing the file or module TARGET")
    add("--only", metavar="REGEX", help="with --ops, the entries whose names match")
    add = parser.add_argument_group("the claim").add_argument
    add("--grad", metavar="TARGET", help="a hand-written gradient, torch, jax, or true if TARGET also returns it")
    add("--hessian", metavar="TARGET", help="a hand-written Hessian")
    add("--hvp", metavar="TARGET", help="a hand-written Hessian-vector product, hvp(x, v)")
    add("--jacobian", action="store_true", help="the function returns an array: check its Jacobian")
    add("--order", type=int, choices=range(1, 5), default=1, help="check derivatives up to this order")
    add("--compiled", action="store_true", help="run the claim through jit")
    add("--argnums", type=_count, nargs="+", metavar="N", help="the arguments to differentiate (default: 0)")
    add = parser.add_argument_group("the point").add_argument
    add(
        "--at",
        action="append",
        nargs="+",
        default=[],
        metavar="POINT",
        help="numbers, name=number pairs, or a .npy, .npz, .json or .csv file; repeat it for further arguments",
    )
    add("--shape", type=_shape, help="draw the first argument at random, with this shape")
    add("--bounds", type=float, nargs=2, metavar=("LOW", "HIGH"), help="the range of random entries (default: -1 1)")
    add("--seed", type=_count, default=0, help="for the random point and directions (default: 0)")
    add("--dtype", choices=["float32", "float64", "complex64", "complex128"], help="convert the point to this type")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark of a CSV file that leaves it in doubt")
    add = parser.add_argument_group("output").add_argument
    add("--json", metavar="FILE", help="write the results as JSON (- for standard output)")
    add("--junit", metavar="FILE", help="write the results as JUnit XML")
    add("--html", metavar="FILE", help="write a self-contained page with plots")
    add("--traceback", action="store_true", help="show the whole traceback of an error")
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    # A leading space keeps argparse from taking -1,2 or -x**2 for an option.
    guarded = [
        f" {word}" if re.match(r"-[\d.]", word) or (before == "--expr" and not word.startswith("--")) else word
        for before, word in zip(["", *arguments], arguments)
    ]
    chosen = parser.parse_args(guarded)
    chosen.words = list(arguments)
    claims = ["grad", "hessian", "hvp", "jacobian", "argnums"]
    mode, excluded = "a TARGET", ["only"]
    if chosen.ops:
        mode, excluded = "--ops", [*claims, "expr", "at", "shape", "bounds", "dtype"]
    elif chosen.expr is not None:
        mode, excluded = "--expr", [*claims, "target", "only", "shape", "dtype"]
    elif chosen.target is None:
        parser.error("name a function such as model.py:loss, or use --expr or --ops (--help has examples)")
    elif not chosen.at and chosen.shape is None:
        parser.error("give a point with --at, or the shape of a random one with --shape")
    for name in excluded:
        if getattr(chosen, name) not in (None, False, []):
            parser.error(f"{'a TARGET' if name == 'target' else '--' + name} cannot be used with {mode}")
    if chosen.bounds and not 0 < chosen.bounds[1] - chosen.bounds[0] < math.inf:
        parser.error("--bounds takes two finite numbers, the lower first")
    if chosen.bounds and chosen.at and chosen.shape is None:
        parser.error("--bounds is for a random point, but --at gives one")
    return chosen
