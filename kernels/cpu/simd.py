"""The CPU's innermost loops, as vector code for Numba's LLVM.

Numba's auto-vectoriser cannot turn a table lookup into a register permute, which is what makes
decoding cost two instructions for 16 codes. So these loops are emitted as vector IR, specialised
to one layout as a Triton kernel is. Python loops unroll; `_Emitter.loop` makes a real one.

Every routine is `void(source, ahead, operand, result, n, plan)`, for `rows` query rows at once. Where widths are
allotted, `plan` is the head's, and each chunk branches to the code for its width.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils

from turboquant_hf.format.allotted import BITS, ROW, SCALE_ROW
from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import CHUNK, PAGE, Group, Layout
from turboquant_hf.kernels.cpu.jit import ENTRY, routine

Value = Any
Routine = Callable[..., int]  # which gives the address of the code for its arguments
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_F32 = ir.FloatType()
_STORED = {torch.float32: _F32, torch.bfloat16: _I16, torch.float16: ir.HalfType(), torch.int8: _I8}
_PERMUTES = {16: "llvm.x86.avx512.permvar.sf.512", 8: "llvm.x86.avx2.permps"}
_FUSE = ("contract", "reassoc")
_CACHE_LINE_WORDS = 32


@cache
def host_lanes() -> int:
    """Floats in a vector register."""
    features = llvm.get_host_cpu_features()
    return 16 if features.get("avx512f") else 8 if features.get("avx2") else 4


@cache
def host_has_matrix_units() -> bool:
    features = llvm.get_host_cpu_features()
    return bool(features.get("amx-bf16") or features.get("sme"))


class _Emitter:
    """One routine under construction. Offsets count elements."""

    def __init__(self, lanes: int, source: Any = _I16) -> None:
        self.lanes = lanes
        self.module = ir.Module()
        pointers = [kind.as_pointer() for kind in (source, source, _F32, _F32)]
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [*pointers, _I64, _I32.as_pointer()]), ENTRY)
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.source, self.ahead, self.operand, self.result, self.n, self.plan = function.args

    def finish(self) -> ir.Module:
        self.ir.ret_void()
        return self.module

    @contextmanager
    def loop(self, count: int | Value) -> Iterator[Value]:
        with cgutils.for_range(self.ir, _I64(count) if isinstance(count, int) else count) as loop:
            yield loop.index

    def at(self, pointer: Value, index: int | Value, stride: int = 1) -> Value:
        return self.ir.gep(pointer, [self.ir.mul(_I64(index) if isinstance(index, int) else index, _I64(stride))])

    def row(self, pointer: Value, row: int) -> Value:
        """A row of a matrix whose stride is the routine's `n`."""
        return self.at(pointer, self.n, row)

    def _vector_at(self, pointer: Value, offset: int) -> Value:
        vector = ir.VectorType(pointer.type.pointee, self.lanes)
        return self.ir.bitcast(self.at(pointer, offset), vector.as_pointer())

    def load(self, pointer: Value, offset: int = 0) -> Value:
        return self.ir.load(self._vector_at(pointer, offset), align=1)

    def store(self, value: Value, pointer: Value, offset: int = 0) -> None:
        self.ir.store(value, self._vector_at(pointer, offset), align=4)

    def variable(self) -> Value:
        """A vector of zeros that lives across a loop, in a register."""
        return cgutils.alloca_once_value(self.ir, self.constant(0.0))

    def constant(self, value: int | float) -> Value:
        return ir.Constant(ir.VectorType(_I32 if isinstance(value, int) else _F32, self.lanes), value)

    def splat(self, pointer: Value, offset: int | Value) -> Value:
        first = self.ir.insert_element(self.constant(0.0), self.ir.load(self.at(pointer, offset)), _I32(0))
        return self.ir.shuffle_vector(first, first, self.constant(0))

    def call(self, name: str, returns: Any, *args: Value, **flags: Any) -> Value:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.ir.call(cgutils.get_or_insert_function(self.module, signature, name), args, **flags)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", a.type, a, b, c)

    def add_product(self, variable: Value, a: Value, b: Value) -> None:
        self.ir.store(self.fma(a, b, self.ir.load(variable)), variable)

    def floats(self, pointer: Value, offset: int = 0) -> Value:
        """Load fp32, fp16, int8 or (as 16-bit words) bf16."""
        stored, wide = self.load(pointer, offset), self.constant(0.0).type
        if stored.type.element == _I16:
            return self.ir.bitcast(self.ir.shl(self.ir.zext(stored, self.constant(0).type), self.constant(16)), wide)
        return self.ir.sitofp(stored, wide) if stored.type.element == _I8 else self.ir.fpext(stored, wide)

    def prefetch(self, pointer: Value, offset: int) -> None:
        """Pages lie apart in memory, so the hardware cannot guess the next one."""
        self.call("llvm.prefetch.p0", ir.VoidType(), self.at(pointer, offset), _I32(0), _I32(2), _I32(1))

    def level(self, layout: Layout, group: Group, chunk: Value, coordinate: int, token: int) -> Value:
        """One coordinate's levels, for a vector of tokens."""
        build, is_even, count = self.ir, layout.method.is_allotted, 2**group.bits
        levels = (np.arange(count) + 0.5) / count - 0.5 if is_even else layout.codebook(group)
        if not group.bits:
            return self.constant(0.0)
        integers, floats = self.constant(0).type, self.constant(0.0).type
        row, place = divmod(coordinate * group.bits, 16)
        codes = build.lshr(build.zext(self.load(chunk, row * PAGE + token), integers), self.constant(place))
        if place + group.bits > 16:
            rest = build.zext(self.load(chunk, (row + 1) * PAGE + token), integers)
            codes = build.or_(codes, build.shl(rest, self.constant(16 - place)))

        if self.lanes in _PERMUTES and len(levels) <= (self.lanes if is_even else 2 * self.lanes):
            # A permute reads only its index's low bits, so a repeated table needs no mask.
            tables = np.resize(levels, (2, self.lanes)).tolist()
            low, high = (self.call(_PERMUTES[self.lanes], floats, floats(table), codes) for table in tables)
            if len(levels) <= self.lanes:
                return low
            in_high = build.icmp_signed("!=", build.and_(codes, self.constant(self.lanes)), self.constant(0))
            return build.select(in_high, high, low)

        codes = build.and_(codes, self.constant(len(levels) - 1))
        if is_even:
            return self.fma(build.sitofp(codes, floats), self.constant(1 / count), self.constant(float(levels[0])))
        if group.shift:
            step = 2.0**-group.shift
            t = build.fsub(build.sitofp(codes, floats), self.constant((count - 1) / 2))
            size = self.call(f"llvm.fabs.v{self.lanes}f32", floats, t)
            slope = self.fma(size, self.constant(group.gain * step**2), self.constant(group.gain * step))
            return build.fmul(t, slope)

        name = f"table{group.table}"
        if name not in self.module.globals:
            cgutils.global_constant(self.module, name, ir.ArrayType(_F32, len(levels))(levels.tolist()))
        looked_up = self.constant(0.0)
        for lane in map(_I32, range(self.lanes)):
            entry = build.gep(self.module.globals[name], [_I32(0), build.extract_element(codes, lane)])
            looked_up = build.insert_element(looked_up, build.load(entry), lane)
        return looked_up

    def _planned(self, chunk: Value, field: int) -> Value:
        return self.ir.sext(self.ir.load(self.at(self.at(self.plan, chunk, 4), field)), _I64)

    def scales(self, layout: Layout, page: Value, row: int) -> Value:
        return self.at(page, self._planned(0, SCALE_ROW) if layout.method.is_allotted else row, PAGE)

    def chunks(self, layout: Layout, groups: Iterable[Group], least: int = 1) -> Iterator[tuple[Group, Value, Value]]:
        """Loops over chunks of at least so many bits. The caller emits their bodies, given a chunk's row and column."""
        for group in groups:
            with self.loop(group.chunks) as index:
                column = self.ir.add(self.ir.mul(index, _I64(CHUNK)), _I64(group.column))
                if not layout.method.is_allotted:
                    yield group, self.ir.add(self.ir.mul(index, _I64(group.bits)), _I64(group.row)), column
                    continue
                row, after = self._planned(index, ROW), self.ir.append_basic_block()
                cases = self.ir.switch(self._planned(index, BITS), after)
                for bits in range(least, MAX_BITS + 1):
                    cases.add_case(bits, body := self.ir.append_basic_block())
                    self.ir.position_at_end(body)
                    yield replace(group, bits=bits), row, column
                    self.ir.branch(after)
                self.ir.position_at_end(after)


def _by_scale(layout: Layout) -> list[tuple[int, list[Group]]]:
    return [(row, list(groups)) for row, groups in groupby(layout.groups, lambda group: group.scale_row)]


def _accumulators(lanes: int) -> int:
    """Half the vector registers."""
    return 8 if lanes == 8 else 16


@routine
def score_page(layout: Layout, rows: int, lanes: int) -> ir.Module:
    """result[row * n + token] += sum over columns of operand[row, column] * scaled level."""
    emit = _Emitter(lanes)
    tokens = range(0, _accumulators(lanes) // 4 * lanes, lanes)
    with emit.loop(PAGE // tokens.stop) as block:
        page, ahead, result = (emit.at(p, block, tokens.stop) for p in (emit.source, emit.ahead, emit.result))
        for scale_row, groups in _by_scale(layout):
            sums = {(row, token): emit.variable() for row in range(rows) for token in tokens}
            for group, first_row, column in emit.chunks(layout, groups):
                chunk, next_chunk = emit.at(page, first_row, PAGE), emit.at(ahead, first_row, PAGE)
                queries = emit.at(emit.operand, column)
                for word_row in range(group.bits):
                    for token in range(0, tokens.stop, _CACHE_LINE_WORDS):
                        emit.prefetch(next_chunk, word_row * PAGE + token)
                for coordinate in range(CHUNK):
                    levels = {token: emit.level(layout, group, chunk, coordinate, token) for token in tokens}
                    for row in range(rows):
                        query = emit.splat(queries, row * layout.columns + coordinate)
                        for token in tokens:
                            emit.add_product(sums[row, token], query, levels[token])
            for (row, token), total in sums.items():
                scales, out = emit.floats(emit.scales(layout, page, scale_row), token), emit.row(result, row)
                emit.store(emit.fma(emit.ir.load(total), scales, emit.load(out, token)), out, token)
            for token in range(0, tokens.stop, _CACHE_LINE_WORDS):
                emit.prefetch(emit.scales(layout, ahead, scale_row), token)
    return emit.finish()


@routine
def sum_page(layout: Layout, rows: int, lanes: int) -> ir.Module:
    """result[row, column, lane] += operand[row * n + token] * scaled level, over each lane's tokens."""
    emit = _Emitter(lanes)
    weights = cgutils.alloca_once(emit.ir, _F32, size=rows * PAGE)
    weights.align = 64
    tokens, zero = range(0, PAGE, lanes), emit.constant(0.0)
    together = _accumulators(lanes) // (2 if rows <= 2 else 4)
    for scale_row, groups in _by_scale(layout):
        for token in tokens:
            scales = emit.floats(emit.scales(layout, emit.source, scale_row), token)
            for row in range(rows):
                weight = emit.load(emit.row(emit.operand, row), token)
                # Unused slots have weight zero and may have any scale, NaN included.
                unused = emit.ir.fcmp_ordered("==", weight, zero)
                emit.store(emit.ir.select(unused, zero, emit.ir.fmul(weight, scales)), weights, row * PAGE + token)
        for token in range(0, PAGE, _CACHE_LINE_WORDS):
            emit.prefetch(emit.scales(layout, emit.ahead, scale_row), token)
        for group, first_row, first_column in emit.chunks(layout, groups):
            chunk, next_chunk = emit.at(emit.source, first_row, PAGE), emit.at(emit.ahead, first_row, PAGE)
            result, lines = emit.at(emit.result, first_column, lanes), range(0, group.bits * PAGE, _CACHE_LINE_WORDS)
            for first in range(0, CHUNK, together):
                for line in lines[first // together :: CHUNK // together]:
                    emit.prefetch(next_chunk, line)
                coordinates = range(first, first + together)
                sums = {(row, column): emit.variable() for row in range(rows) for column in coordinates}
                with emit.loop(len(tokens)) as step:
                    words, step_weights = emit.at(chunk, step, lanes), emit.at(weights, step, lanes)
                    for coordinate in coordinates:
                        level = emit.level(layout, group, words, coordinate, 0)
                        for row in range(rows):
                            emit.add_product(sums[row, coordinate], emit.load(step_weights, row * PAGE), level)
                for (row, coordinate), total in sums.items():
                    offset = (row * layout.columns + coordinate) * lanes
                    emit.store(emit.ir.fadd(emit.load(result, offset), emit.ir.load(total)), result, offset)
    return emit.finish()


@routine
def unpack_page(layout: Layout, lanes: int) -> ir.Module:
    """result[column * n + token] = scaled level."""
    emit = _Emitter(lanes)
    for group, row, column in emit.chunks(layout, layout.groups, least=0):
        with emit.loop(PAGE // lanes) as step:
            page = emit.at(emit.source, step, lanes)
            chunk, scales = emit.at(page, row, PAGE), emit.floats(emit.scales(layout, page, group.scale_row))
            result = emit.at(emit.at(emit.result, step, lanes), emit.ir.mul(column, emit.n))
            for coordinate in range(CHUNK):
                level = emit.level(layout, group, chunk, coordinate, 0)
                emit.store(emit.ir.fmul(level, scales), emit.row(result, coordinate))
    return emit.finish()


# The two dense routines take a whole vector as one IR value, which LLVM cuts into registers.


@routine
def dense_dots(dtype: torch.dtype, width: int, rows: int) -> ir.Module:
    """result[row, i] = operand[row] . source[i], for i < n."""
    emit = _Emitter(width, _STORED[dtype])
    for row in range(rows):
        query = emit.load(emit.operand, row * width)
        with emit.loop(emit.n) as i:
            products = emit.ir.fmul(query, emit.floats(emit.at(emit.source, i, width)), flags=_FUSE)
            total = emit.call(f"llvm.vector.reduce.fadd.v{width}f32", _F32, _F32(-0.0), products, fastmath=_FUSE)
            emit.ir.store(total, emit.at(emit.row(emit.result, row), i))
    return emit.finish()


@routine
def dense_sums(dtype: torch.dtype, width: int, rows: int) -> ir.Module:
    """result[row] = sum of operand[row, i] * source[i], for i < n where that weight is not zero."""
    emit = _Emitter(width, _STORED[dtype])
    for row in range(rows):
        total, weights = emit.variable(), emit.row(emit.operand, row)
        with emit.loop(emit.n) as i:
            used = emit.ir.fcmp_unordered("!=", emit.ir.load(emit.at(weights, i)), _F32(0.0))
            with emit.ir.if_then(used, likely=True):
                emit.add_product(total, emit.splat(weights, i), emit.floats(emit.at(emit.source, i, width)))
        emit.store(emit.ir.load(total), emit.result, row * width)
    return emit.finish()
