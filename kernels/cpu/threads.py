"""Running a kernel on the threads that torch computes with.

Torch's OpenMP threads spin between operations, so they take up work at once, and would fight a
second pool for the cores. Kernels enter that runtime as torch does, and therefore work wherever
torch works. Numba's `prange` would not do: it aborts in a forked child, and starting it fixes
`multiprocessing`'s start method.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Team = tuple[int, int]  # the address of `GOMP_parallel`, and the threads to ask it for
_ALONE = (0, 1)


@cache
def _openmp_entry() -> int | None:
    # Torch loads its runtime globally. GNU's has this function, and on Unix so do LLVM's and Intel's.
    symbols = ctypes.CDLL(None) if os.name == "posix" else None
    return ctypes.cast(getattr(symbols, "GOMP_parallel", None), ctypes.c_void_p).value  # type: ignore[arg-type]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count(), "turboquant_hf")


def launch(kernel: Callable[..., None], *args: object) -> None:
    """Run `kernel(team, counter, *args)`, whose threads share out their work by the counter, one int64.

    The team has torch's size, because OpenMP rebuilds its pool whenever the size changes.
    """
    threads, counter = torch.get_num_threads(), np.zeros(1, np.int64)
    if entry := _openmp_entry():
        return kernel((entry, threads), counter, *args)
    # Where torch's threads are out of reach, as on Windows, Python's stand in.
    others = [_pool(os.getpid()).submit(kernel, _ALONE, counter, *args) for _ in range(threads - 1)]
    try:
        kernel(_ALONE, counter, *args)
    finally:
        wait(others)  # They write through addresses, which keep nothing alive.
    for other in others:
        other.result()


@intrinsic
def in_parallel(typing: Any, team: Any, work: Any, arguments: Any) -> Any:
    """Call `work(*arguments)` on every thread of a team, and wait for them all."""
    call = typing.resolve_function_type(work, tuple(arguments), {})
    compiled = work.dispatcher.get_compile_result(call)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # What the threads are handed: the arguments, and a flag that any of them sets if it fails.
        shared = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [args[2], cgutils.false_bit])
        )
        member_type = ir.FunctionType(ir.VoidType(), [shared.type])
        member = ir.Function(builder.module, member_type, builder.module.get_unique_name("team_member"))
        member.linkage = "internal"
        inside = ir.IRBuilder(member.append_basic_block())
        values = cgutils.unpack_tuple(inside, inside.load(cgutils.gep_inbounds(inside, member.args[0], 0, 0)))
        context.add_linking_libs([compiled.library])
        status, _ = context.call_internal_no_propagate(inside, compiled.fndesc, call, values)
        with cgutils.if_unlikely(inside, status.is_error):
            inside.store(cgutils.true_bit, cgutils.gep_inbounds(inside, member.args[0], 0, 1))
        inside.ret_void()

        address, threads = cgutils.unpack_tuple(builder, args[0])
        word = ir.IntType(32)
        parallel = ir.FunctionType(ir.VoidType(), [member.type, shared.type, word, word])
        with builder.if_else(builder.icmp_signed("==", threads, threads.type(1))) as (alone, together):
            with alone:
                builder.call(member, [shared])
            with together:
                entry = builder.inttoptr(address, parallel.as_pointer())
                builder.call(entry, [member, shared, builder.trunc(threads, word), word(0)])
        # Allocating is all that can fail in a kernel.
        with cgutils.if_unlikely(builder, builder.load(cgutils.gep_inbounds(builder, shared, 0, 1))):
            context.call_conv.return_user_exc(builder, MemoryError, ("a CPU kernel could not allocate its scratch",))

    return types.void(team, work, arguments), emit
