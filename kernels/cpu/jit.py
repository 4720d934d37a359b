"""Compiling Numba kernels and vector routines, and keeping them on disk for later processes where that is allowed."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir
from numba import njit
from numba.core.compiler_lock import global_compiler_lock
from numba.misc.appdirs import user_cache_dir

from turboquant_hf.format import allotted, byte_scales, codebooks, layout, notes, polar, refined
from turboquant_hf.kernels import tables
from turboquant_hf.kernels.cpu.forms import host

ENTRY = "routine"
_engines: list[Any] = []  # An engine owns its machine code.

# A child forked in the middle of another thread's compilation would wait for this lock for ever.
if hasattr(os, "register_at_fork"):
    _unlock = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_unlock, after_in_child=_unlock)


@cache
def _version() -> str:
    """Of all the source that is compiled into a kernel."""
    others = (
        Path(module.__file__ or "")
        for module in (allotted, byte_scales, codebooks, layout, notes, polar, refined, tables)
    )
    files = (*sorted(Path(__file__).parent.glob("*.py")), *others)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def kernel(function: Callable[..., Any]) -> Any:
    """`njit`, with the options that every kernel shares."""
    # Numba files a kernel by this name, and would notice a change only in its own module.
    function.__qualname__ += f"_{_version()}"
    # No "nnan" or "ninf": masks are infinities, and a NaN in the cache must reach the output.
    compiled = njit(function, nogil=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz"})
    with suppress(RuntimeError):  # Numba found no folder that it may write to
        compiled.enable_caching()
    return compiled


def _machine() -> Any:
    return llvm.Target.from_default_triple().create_target_machine(*host(), opt=2, jit=True)


def _compile(source: ir.Module) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(str(source))
    # The IR is already unrolled and vectorised. It only needs its variables put in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def _kept(key: bytes, build: Callable[[], bytes]) -> bytes:
    """A file that is missing, damaged or unwritable costs only a compilation."""
    path = Path(user_cache_dir("turboquant_hf")) / hashlib.sha256(key).hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code = build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def routine(emit: Callable[..., ir.Module]) -> Callable[..., int]:
    """Make a function that emits a routine return that routine's address."""

    @cache
    @wraps(emit)
    def address(*args: Any) -> int:
        key = repr((emit.__module__, emit.__name__, args, host(), llvmlite.__version__, _version())).encode()
        with global_compiler_lock:  # LLVM is shared with Numba, and is not thread-safe
            code = _kept(key, lambda: _compile(emit(*args)))
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _engines.append(engine)
            return int(engine.get_function_address(ENTRY))

    return address
