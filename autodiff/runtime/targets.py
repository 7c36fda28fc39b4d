"""A processor other than this one, from its name. LLVM does not list a processor's features, so they are read off
the code that it makes for a probe. That runs in a process of its own, as LLVM ends one that names an unknown processor.
"""

from __future__ import annotations

import functools
import subprocess
import sys

from autodiff.compiler.native.host import Host, host
from gradients import Error

_PROBE = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets(); llvm.initialize_all_asmprinters()
module = llvm.parse_assembly('''
declare <8 x double> @llvm.fmuladd.v8f64(<8 x double>, <8 x double>, <8 x double>)
define void @probe(ptr %at) {
  %x = load <8 x double>, ptr %at
  %y = call <8 x double> @llvm.fmuladd.v8f64(<8 x double> %x, <8 x double> %x, <8 x double> %x)
  store <8 x double> %y, ptr %at
  ret void
}''')
print(llvm.Target.from_triple(sys.argv[1]).create_target_machine(sys.argv[2]).emit_assembly(module))
"""
_SIGNS = {"avx": "ymm", "avx512f": "zmm", "fma": "vfmadd"}


@functools.cache
def target_named(cpu: str | None, triple: str | None) -> Host:
    """With no `cpu`, this processor, or for another `triple` the oldest of its kind."""
    if cpu is None and triple is None:
        return host()
    target = Host(triple or host().triple, cpu or "", "")
    if not (target.x86 or target.arm):
        raise Error(f"No code can be made for {triple!r}.", "name a triple that starts with x86_64 or aarch64.")
    cpu = cpu or ("x86-64" if target.x86 else "generic")
    probe = subprocess.run([sys.executable, "-c", _PROBE, target.triple, cpu], capture_output=True, text=True)
    if probe.returncode or "not a recognized" in probe.stderr or ":" not in probe.stdout:
        raise Error(
            f"LLVM does not know the 64-bit processor {cpu!r} for {target.triple}.",
            "name it as for clang's -march or -mcpu: x86-64, x86-64-v3, znver4, cortex-a72, apple-m1.",
        )
    features = [f"+{feature}" for feature, sign in _SIGNS.items() if target.x86 and sign in probe.stdout]
    return Host(target.triple, cpu, ",".join(features))
