import ctypes
import gc
import runpy
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from autodiff.runtime import loader
from autodiff.runtime.loader import load


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODIFF_CACHE_DIR", str(tmp_path))


def adder(step):
    return f"define i64 @add(i64 %x) {{\n%y = add i64 %x, {step}\nret i64 %y\n}}"


def add(code, x):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address("add"))(x)


def test_modules_with_the_same_symbol_stay_apart():
    one, two = load(adder(1)), load(adder(2))
    assert (add(one, 10), add(two, 10)) == (11, 12)


def test_the_second_load_comes_from_the_cache():
    first, second, other = load(adder(3)), load(adder(3)), load(adder(4))
    assert (first.cached, second.cached, other.cached) == (False, True, False)
    assert add(second, 1) == 4


def test_code_is_freed_without_harm_to_other_code():
    kept, dropped = load(adder(1)), load(adder(2))
    library = weakref.ref(dropped._library)
    del dropped
    gc.collect()
    load(adder(3))
    assert library() is None
    assert add(kept, 1) == 2


def test_threads_load_and_free_at_once():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda step: add(load(adder(step % 8)), 0), range(32))) == [*range(8)] * 4


def test_a_missing_llvmlite_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    with pytest.raises(ImportError, match="Fix: install it"):
        runpy.run_path(loader.__file__)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_ends_the_wait_for_llvm_and_leaves_it_usable(monkeypatch):
    compile_object, interrupted = loader.compile_object, threading.Event()

    def slow_compile(text, target):
        with loader._lock:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            interrupted.wait(20)
        return compile_object(text, target)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loader, "compile_object", slow_compile)
            load(adder(6))
    finally:
        interrupted.set()
        signal.signal(signal.SIGUSR1, previous)
    assert add(load(adder(6)), 1) == 7


def test_bad_text_raises_and_leaves_the_loader_working():
    with pytest.raises(RuntimeError, match="undefined value"):
        load("define i64 @add() {\nret i64 %missing\n}")
    assert add(load(adder(5)), 0) == 5


def test_a_linker_lasts_just_as_long_as_its_code(monkeypatch):
    linkers, create = [], loader._linker.__wrapped__

    def fresh_linker(generation):
        linkers.append(weakref.ref(linker := create(generation)))
        return linker

    monkeypatch.setattr(loader, "_linker", fresh_linker)
    kept, dropped = load(adder(1)), load(adder(2))
    dropped.cycle = dropped
    del dropped
    gc.collect()
    load(adder(3))
    assert [linker() is None for linker in linkers[:2]] == [False, True]
    assert add(kept, 1) == 2
