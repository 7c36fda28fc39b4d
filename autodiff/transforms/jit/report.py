"""What `explain` tells."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

from autodiff.transforms.jit.entry import Entry
from gradients.errors import describe_site, line_of

_MOST_GUARDS = 40
_FIXES = {  # By how a reason begins. The first that fits is given.
    ("prints", "logs", "reads or writes a file"): "do that outside the compiled function.",
    ("draws",): "draw outside and pass the array in, or use a method of np.random.Generator that returns the draw.",
    ("assigns", "changes", "deletes"): "return the value, or write it into an array.",
    ("raises",): "if the function runs without jit, this is a fault in autodiff; please report it.",
    ("writes to",): "write into a contiguous array of its own, or return the value.",
    ("reads", "uses"): "pass what it needs of that as an argument, in plain arrays and numbers.",
    ("calls",): "call that outside and pass its result in, or give it a rule with gradients.register.",
    ("returns", "stores"): "use arrays and numbers, in tuples, lists, dicts or dataclasses.",
    ("never settles on a path",): "write it with np.where or ad.while_loop, on arrays of a fixed size.",
    ("never settles",): "keep shapes, strings and the lengths of lists the same from call to call.",
    ("has NumPy raise",): "test the result with np.isfinite instead.",
    ("has a callback",): "pass that value to the callback as an argument.",
}


@dataclass(frozen=True)
class Explanation:
    """How one call runs. `traces` is how often the function has been traced; `reason` is why it is not `compiled`."""

    compiled: bool
    traces: int
    reason: str | None
    text: str

    def __str__(self) -> str:
        return self.text


def on_tape(name: str, reason: str, site: Any) -> str:
    where = f"\n{describe_site(site)}" if site else ""
    fix = next((f"\nFix: {text}" for starts, text in _FIXES.items() if reason.startswith(starts)), "")
    return f"{name} runs on the tape, not compiled, because it {reason}.{where}{fix}"


def describe(name: str, entry: Entry, traces: int) -> str:
    steps = entry.plan.steps
    counts = Counter(step.kind for step in steps)
    lines = [
        f"{name} runs compiled (traces so far: {traces}).",
        f"Inputs: {', '.join(entry.inputs) or 'none'}",
        "Steps:",
    ]
    lines += [f"  {'  ' * step.depth}{step.kind}: {step.text}{_places(step.sites)}" for step in steps]
    lines.append(f"Left to NumPy or SciPy: {counts['callback'] or 'nothing'}")
    lines += ["Effects:"] * bool(entry.effects) + [f"  {effect}" for effect in entry.effects]
    guards = list({f"  {guard.text}{_places([guard.site])}": None for guard in entry.guards if not guard.routine})
    lines += ["Guards:", *guards[:_MOST_GUARDS]]
    if len(guards) > _MOST_GUARDS:
        lines.append(f"  {len(guards) - _MOST_GUARDS} more like these")
    routine = sum(guard.routine for guard in entry.guards)
    lines.append(f"  {routine} checks that types, functions, modules and their code are the same")
    return "\n".join(lines)


def _places(sites: Any) -> str:
    places = sorted({(os.path.basename(site[0].co_filename), line_of(site)) for site in sites if site})
    return f"  ({', '.join(f'{file}:{line}' for file, line in places[:4])})" if places else ""
