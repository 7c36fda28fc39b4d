"""Turns LLVM IR text into machine code in this process.

The object code depends only on the text, the processor, LLVM and the settings here, and those are its key in the disk
cache. Outside symbols are bound afresh on each load. The code stays mapped for as long as its `Code` is alive.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from autodiff.compiler.native import foreign, workers
from autodiff.compiler.native.host import Host, host
from autodiff.runtime import cache
from gradients import Error


class NoCompilerError(Error, ImportError):
    """llvmlite is missing, as it is on macOS with an Intel processor, for which it has no wheel."""


try:
    import llvmlite
    import llvmlite.binding as llvm
except (ImportError, OSError) as error:
    raise NoCompilerError(
        f"jit and Session need llvmlite, which could not be loaded: {error}",
        "install it (conda-forge has builds that PyPI lacks), or leave out jit: gradients work without it.",
    ) from error

# The text arrives vectorised. On the benchmarks, instruction combining and value numbering only added compile time.
_PASSES = ("always_inliner", "global_dead_code_eliminate", "sroa", "simplify_cfg", "dead_code_elimination")
_CODEGEN_LEVEL = 1  # Level 2 took longer, and gave no faster code.

_EXPORT = re.compile(r"^\s*define (?!internal|private)[^@]*@\"?([\w.$-]+)", re.MULTILINE)
_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 64  # A linker keeps 8 kB of each library that it has unloaded, until it goes itself.
# The next load unloads what was dropped. A finaliser would wait for LLVM's lock, and could swallow a Ctrl-C.
_loaded: dict[weakref.ref[Code], tuple[llvm.ResourceTracker, llvm.LLJIT]] = {}
_dropped: list[weakref.ref[Code]] = []
_pools: list[Code] = []

# llvmlite takes this lock around each call, finalizers included. A second lock of our own could deadlock against it.
_lock = llvm.ffi.lib._lock
if os.name == "posix":
    # A child must not inherit LLVM in the middle of another thread's work.
    os.register_at_fork(
        before=_lock.__enter__,
        after_in_parent=lambda: _lock.__exit__(None, None, None),
        after_in_child=lambda: _lock.__exit__(None, None, None),
    )


class Code:
    """Loaded machine code. Keep it for as long as any of its addresses may be called."""

    def __init__(self, library: llvm.ResourceTracker, linker: llvm.LLJIT, cached: bool) -> None:
        self._library = library
        self.cached = cached
        _loaded[weakref.ref(self, _dropped.append)] = library, linker

    def address(self, name: str) -> int:
        """Where a function that is not `internal` starts."""
        return self._library[name]


def load(text: str) -> Code:
    """Compile a module, or fetch it from the cache, and link it."""
    if threading.current_thread() is not threading.main_thread():
        return _load(text)
    # A signal's exception inside llvmlite can leave its lock held. On another thread, it only ends this wait.
    helper = ThreadPoolExecutor(1)
    try:
        loading = helper.submit(_load, text)
    except RuntimeError:  # no thread can start, as at exit
        return _load(text)
    finally:
        helper.shutdown(wait=False)
    code = loading.result()
    helper.shutdown()  # so that a fork finds no thread
    return code


def _load(text: str) -> Code:
    target = host()
    settings = llvm.llvm_version_info, target, _PASSES, _CODEGEN_LEVEL, _has_jitlink()
    key = cache.key(llvmlite.__version__, repr(settings), text)
    stored = cache.read(key)
    image = stored or compile_object(text, target)
    if not stored:
        cache.write(key, image)
    return Code(*_link(image, text), cached=bool(stored))


def compile_object(text: str, target: Host, to_load: bool = True) -> bytes:
    """The object file of a module, `to_load` into this process or else for the system's linker."""
    # A context of its own frees the module's types and constants, which the global one would keep for ever.
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(target, large=to_load and not _has_jitlink())
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        with llvm.create_pipeline_tuning_options() as options, llvm.create_pass_builder(machine, options) as builder:
            _pass_manager().run(module, builder)
        return machine.emit_object(module)


def pool_code() -> Code:
    """The thread pool's code, of which a process has one copy that is never unloaded."""
    if not _pools:
        _pools.append(load(workers.pool_text(host())))
    return _pools[0]  # also for a thread that raced to load another


def _link(image: bytes, text: str) -> tuple[llvm.ResourceTracker, llvm.LLJIT]:
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for symbol in set(foreign.SYMBOL.findall(text)):
        builder.import_symbol(symbol, foreign.address(symbol))
    exports = _EXPORT.findall(text)
    if workers.PARALLEL_FOR in text and workers.PARALLEL_FOR not in exports:
        builder.import_symbol(workers.PARALLEL_FOR, pool_code().address(workers.PARALLEL_FOR))
    for symbol in exports:
        builder.export_symbol(symbol)
    with _lock:
        while _dropped:
            library, linker = _loaded.pop(_dropped.pop())
            library.close()  # while its linker lives
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        return builder.link(linker, f"module{number}"), linker


@functools.cache
def _pass_manager() -> llvm.ModulePassManager:
    """llvmlite never frees one, so there is only one."""
    manager = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(manager, f"add_{name}_pass")()
    return manager


@functools.cache
def _machine(target: Host, large: bool) -> llvm.TargetMachine:
    if target.triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    model = {"reloc": "default", "codemodel": "large"} if large else {"reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=_CODEGEN_LEVEL, **model
    )


@functools.cache
def _has_jitlink() -> bool:
    """JITLink keeps a module's sections together, as the small code model needs. Windows lacks it."""
    try:
        llvm.create_lljit_compiler(_machine(host(), large=False), use_jit_link=True).close()
    except RuntimeError:
        return False
    return True


@functools.lru_cache(1)
def _linker(generation: int) -> llvm.LLJIT:
    return llvm.create_lljit_compiler(_machine(host(), large=not _has_jitlink()), use_jit_link=_has_jitlink())
