"""Writing the CPU's innermost loops as vector code for Numba's LLVM.

Numba's auto-vectoriser finds neither register permutes nor products of bytes, which are what make decoding cheap. So
these loops are emitted as vector IR, specialised to one layout as a Triton kernel is. Python loops unroll;
`Emitter.loop` makes a real one.

Every routine is `void(source, ahead, operand, result, n, plan)`, for `rows` query rows at once. Where widths are
allotted, `plan` is the head's, and each chunk branches to the code for its width.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from turboquant_hf.format import byte_scales
from turboquant_hf.format.allotted import BITS
from turboquant_hf.kernels.cpu.intrinsics import emit_prefetch
from turboquant_hf.kernels.cpu.jit import ENTRY

Value = Any
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()
STORED = {torch.float32: F32, torch.bfloat16: I16, torch.float16: ir.HalfType(), torch.int8: I8}
CACHE_LINE_WORDS = 32


class Emitter:
    """One routine under construction. Offsets count elements."""

    def __init__(self, lanes: int, source: Any = I16) -> None:
        self.lanes = lanes
        self.module = ir.Module()
        pointers = [kind.as_pointer() for kind in (source, source, F32, F32)]
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [*pointers, I64, I32.as_pointer()]), ENTRY)
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.source, self.ahead, self.operand, self.result, self.n, self.plan = function.args

    def finish(self) -> ir.Module:
        self.ir.ret_void()
        return self.module

    @property
    def accumulators(self) -> int:
        """Half the vector registers."""
        return 8 if self.lanes == 8 else 16

    def together(self, rows: int) -> int:
        """The accumulators for each of so many rows: a power of two that leaves a quarter of the registers free."""
        return 1 << (3 * self.accumulators // 2 // max(rows, 2)).bit_length() - 1

    # Control

    @contextmanager
    def loop(self, count: int | Value) -> Iterator[Value]:
        with cgutils.for_range(self.ir, I64(count) if isinstance(count, int) else count) as loop:
            yield loop.index

    @contextmanager
    def blocks(self, count: Value, size: int) -> Iterator[tuple[Value, Value]]:
        """A loop over `count` things, so many at a time: the first of each block, and how many it has."""
        with cgutils.for_range_slice(self.ir, I64(0), count, I64(size)) as (first, _):
            yield first, self.call("llvm.smin.i64", I64, self.ir.sub(count, first), I64(size))

    def planned(self, chunk: int | Value, field: int) -> Value:
        return self.integer(self.at(self.plan, chunk, 4), field)

    def widths(self, chunk: Value, among: Iterable[int]) -> Iterator[int]:
        """A branch on an allotted chunk's bits. The caller emits each case, and other widths do nothing."""
        after = self.ir.append_basic_block()
        cases = self.ir.switch(self.planned(chunk, BITS), after)
        for bits in among:
            cases.add_case(bits, body := self.ir.append_basic_block())
            self.ir.position_at_end(body)
            yield bits
            self.ir.branch(after)
        self.ir.position_at_end(after)

    def call(self, name: str, returns: Any, *args: Value, **flags: Any) -> Value:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.ir.call(cgutils.get_or_insert_function(self.module, signature, name), args, **flags)

    # Memory

    def at(self, pointer: Value, index: int | Value, stride: int = 1) -> Value:
        return self.ir.gep(pointer, [self.ir.mul(I64(index) if isinstance(index, int) else index, I64(stride))])

    def row(self, pointer: Value, row: int | Value) -> Value:
        """A row of a matrix whose stride is the routine's `n`."""
        return self.at(pointer, self.ir.mul(self.n, I64(row) if isinstance(row, int) else row))

    def buffer(self, floats: int) -> Value:
        memory = cgutils.alloca_once(self.ir, F32, size=floats)
        memory.align = 64
        return memory

    def load(self, pointer: Value, offset: int = 0, count: int | None = None) -> Value:
        vector = ir.VectorType(pointer.type.pointee, count or self.lanes)
        return self.ir.load(self.ir.bitcast(self.at(pointer, offset), vector.as_pointer()), align=1)

    def store(self, value: Value, pointer: Value, offset: int = 0) -> None:
        self.ir.store(value, self.ir.bitcast(self.at(pointer, offset), value.type.as_pointer()), align=4)

    def integer(self, pointer: Value, offset: int) -> Value:
        return self.ir.sext(self.ir.load(self.ir.bitcast(self.at(pointer, offset), I32.as_pointer())), I64)

    def splat(self, pointer: Value, offset: int | Value) -> Value:
        return self.broadcast(self.ir.load(self.at(pointer, offset)))

    def floats(self, pointer: Value, offset: int = 0, count: int | None = None) -> Value:
        """Load fp32, fp16, int8 or (as 16-bit words) bf16. Lanes past `count` are zero."""
        stored, wide = self.load(pointer, offset, count), self.constant(0.0).type
        stored = self.shuffle([stored, stored.type(None)], [min(i, stored.type.count) for i in range(self.lanes)])
        if stored.type.element == I16:
            return self.ir.bitcast(self.ir.shl(self.ir.zext(stored, self.constant(0).type), self.constant(16)), wide)
        return self.ir.sitofp(stored, wide) if stored.type.element == I8 else self.ir.fpext(stored, wide)

    def byte_scales(self, pointer: Value, offset: int, place: Value) -> Value:
        """Load one byte of each word: the high one if `place` is odd."""
        build, words = self.ir, self.load(pointer, offset)
        shift = self.broadcast(build.trunc(build.mul(build.and_(place, I64(1)), I64(8)), I16))
        own = build.and_(build.lshr(words, shift), words.type(0xFF))
        halves = build.shl(own, words.type(byte_scales.DROPPED_OF_HALF))
        return build.fpext(build.bitcast(halves, ir.VectorType(ir.HalfType(), self.lanes)), self.constant(0.0).type)

    def prefetch(self, pointer: Value, offset: int) -> None:
        emit_prefetch(self.ir, self.at(pointer, offset))

    # Vectors

    def constant(self, value: int | float) -> Value:
        return ir.Constant(ir.VectorType(I32 if isinstance(value, int) else F32, self.lanes), value)

    def variable(self, first: Value = None) -> Value:
        """A vector that lives across a loop, in a register. It starts as zeros."""
        return cgutils.alloca_once_value(self.ir, self.constant(0.0) if first is None else first)

    def broadcast(self, scalar: Value) -> Value:
        vector = ir.VectorType(scalar.type, self.lanes)(None)
        return self.shuffle([self.ir.insert_element(vector, scalar, I32(0))], [0] * self.lanes)

    def shuffle(self, vectors: Sequence[Value], lanes: Iterable[int]) -> Value:
        """Those lanes of a power of two of vectors, end to end."""
        if len(vectors) > 2:
            half = len(vectors) // 2
            vectors = [self.shuffle(x, range(half * vectors[0].type.count)) for x in (vectors[:half], vectors[half:])]
        mask = ir.VectorType(I32, len(lanes := list(lanes)))(lanes)
        return self.ir.shuffle_vector(vectors[0], vectors[-1], mask)

    def totals(self, vectors: Sequence[Value]) -> Value:
        """Each one's sum, in a lane of its own. Up to a register's worth take three instructions apiece."""
        lanes, vectors = self.lanes, [*vectors] * self.lanes
        # Shuffles within four floats are the cheap ones, and go first.
        for level in range(lanes.bit_length() - 1):
            block, span = (1, 4) if level < 2 else (4, lanes)
            starts = product(range(0, lanes, span), (0, lanes), range(0, span, 2 * block), range(block))
            evens = [sum(start) for start in starts]
            vectors = [
                self.ir.fadd(self.shuffle(pair, evens), self.shuffle(pair, (i + block for i in evens)))
                for pair in (vectors[i : i + 2] for i in range(0, lanes >> level, 2))
            ]
        return vectors[0]

    def total(self, vector: Value) -> Value:
        return self.call(f"llvm.vector.reduce.fadd.v{self.lanes}f32", F32, F32(0), vector, fastmath=("reassoc",))

    def view(self, vector: Value, element: Any) -> Value:
        """A whole register, as other elements."""
        return self.ir.bitcast(vector, ir.VectorType(element, self.lanes * 32 // getattr(element, "width", 32)))

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", a.type, a, b, c)

    def weighted(self, weights: Value, x: Value) -> Value:
        """Their product. Unused slots have weight zero and may hold anything, NaN included."""
        zero = self.constant(0.0)
        return self.ir.select(self.ir.fcmp_ordered("==", weights, zero), zero, self.ir.fmul(weights, x))

    def update(self, variable: Value, operation: Callable[..., Value], *args: Value) -> None:
        self.ir.store(operation(self.ir.load(variable), *args), variable)

    def add_product(self, variable: Value, a: Value, b: Value) -> None:
        self.ir.store(self.fma(a, b, self.ir.load(variable)), variable)
