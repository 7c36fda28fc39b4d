"""`gradient-check`. Exit status: 0 pass, 1 fail, 2 usage, 3 inconclusive.

A small check should cost little more than importing NumPy, so Rich, SymPy and the report writers load on first use.
"""

import contextlib
import sys
import traceback
from collections.abc import Sequence

from autodiff.cli import commands, options, output
from autodiff.cli.errors import UsageError, describe

STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
USAGE = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        chosen = options.parse(sys.argv[1:] if arguments is None else arguments)
    except SystemExit as stop:
        return USAGE if stop.code else 0
    try:
        # With the JSON on standard output, what the user's code prints must go elsewhere.
        with contextlib.redirect_stdout(sys.stderr if chosen.json == "-" else sys.stdout):
            results = commands.run(chosen)
            output.show(results)
        output.write(results, chosen)
    except KeyboardInterrupt:
        return 130
    except (Exception, SystemExit) as error:
        if chosen.traceback:
            traceback.print_exc()
        print(f"gradient-check: {error if isinstance(error, UsageError) else describe(error)}", file=sys.stderr)
        return USAGE
    return STATUS[results.verdict]
