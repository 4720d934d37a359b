"""What the Numba loops need and Numba lacks: raw addresses, calls through them, bit casts, atomics."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """`pointer(address, np.int32)[i]` reads memory that a torch tensor owns."""
    result = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


@intrinsic
def record_at(typing: Any, address: Any, kind: Any) -> Any:
    """The same for a record of a NumPy dtype, whose fields are then read by name."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind.dtype))

    return kind.dtype(types.int64, kind), emit


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(*[types.int64] * 3), emit


@intrinsic
def run(typing: Any, routine: Any, source: Any, ahead: Any, operand: Any, result: Any, n: Any, plan: Any) -> Any:
    """Call a routine that an `Emitter` has made. All its pointers are given as addresses."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 6)
        builder.call(builder.inttoptr(args[0], function.as_pointer()), args[1:])

    return types.void(*[types.int64] * 7), emit


@intrinsic
def fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    """Add to the int64 at an address, atomically, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], args[1].type.as_pointer()), args[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Of a line that is soon to be read, into L2. Pages lie apart in memory, so the hardware cannot guess the next."""
    args = [builder.bitcast(pointer, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 2, 1))]
    signature = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0"), args)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, builder.inttoptr(args[0], cgutils.voidptr_t))

    return types.void(types.int64), emit


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def float_from_bits(typing: Any, bits: Any) -> Any:
    return types.float32(types.int32), _bitcast


@intrinsic
def bits_of_float(typing: Any, value: Any) -> Any:
    return types.int32(types.float32), _bitcast
