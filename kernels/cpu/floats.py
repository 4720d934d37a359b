"""Loops over a page in floats, for any layout on any CPU."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, product

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from turboquant_hf.format.allotted import ROW, SCALE_ROW
from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import CHUNK, PAGE, Group, Layout
from turboquant_hf.kernels.cpu import forms
from turboquant_hf.kernels.cpu.emitter import CACHE_LINE_WORDS, F32, I32, I64, Emitter, Value
from turboquant_hf.kernels.cpu.jit import routine

_PERMUTES = {16: "llvm.x86.avx512.permvar.sf.512", 8: "llvm.x86.avx2.permps"}


def scaled_weights(emit: Emitter, scales: Value, row: int | Value, token: int) -> Value:
    """Of the operand. Unused slots have weight zero and may have any scale, NaN included."""
    weights, zero = emit.load(emit.row(emit.operand, row), token), emit.constant(0.0)
    products = emit.ir.fmul(weights, emit.floats(scales, token))
    return emit.ir.select(emit.ir.fcmp_ordered("==", weights, zero), zero, products)


class _Decoder(Emitter):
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

        if (
            self.lanes in _PERMUTES
            and self.lanes <= forms.native().lanes
            and len(levels) <= (self.lanes if is_even else 2 * self.lanes)
        ):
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
            cgutils.global_constant(self.module, name, ir.ArrayType(F32, len(levels))(levels.tolist()))
        looked_up = self.constant(0.0)
        for lane in map(I32, range(self.lanes)):
            entry = build.gep(self.module.globals[name], [I32(0), build.extract_element(codes, lane)])
            looked_up = build.insert_element(looked_up, build.load(entry), lane)
        return looked_up

    def scales(self, layout: Layout, page: Value, row: int) -> Value:
        return self.at(page, self.planned(0, SCALE_ROW) if layout.method.is_allotted else row, PAGE)

    def chunks(self, layout: Layout, groups: Iterable[Group], least: int = 1) -> Iterator[tuple[Group, Value, Value]]:
        """Loops over chunks of at least so many bits. The caller emits their bodies, given a chunk's row and column."""
        for group in groups:
            with self.loop(group.chunks) as index:
                column = self.ir.add(self.ir.mul(index, I64(CHUNK)), I64(group.column))
                if not layout.method.is_allotted:
                    yield group, self.ir.add(self.ir.mul(index, I64(group.bits)), I64(group.row)), column
                    continue
                for bits in self.widths(index, range(least, MAX_BITS + 1)):
                    yield replace(group, bits=bits), self.planned(index, ROW), column


def _by_scale(layout: Layout) -> list[tuple[int, list[Group]]]:
    return [(row, list(groups)) for row, groups in groupby(layout.groups, lambda group: group.scale_row)]


@routine
def score_page(layout: Layout, rows: int, lanes: int) -> ir.Module:
    """result[row * n + token] += sum over columns of operand[row, column] * scaled level."""
    emit = _Decoder(lanes)
    tokens = range(0, emit.accumulators // 4 * lanes, lanes)
    with emit.loop(PAGE // tokens.stop) as block:
        page, ahead, result = (emit.at(p, block, tokens.stop) for p in (emit.source, emit.ahead, emit.result))
        for scale_row, groups in _by_scale(layout):
            sums = {(row, token): emit.variable() for row in range(rows) for token in tokens}
            for group, first_row, column in emit.chunks(layout, groups):
                chunk, next_chunk = emit.at(page, first_row, PAGE), emit.at(ahead, first_row, PAGE)
                queries = emit.at(emit.operand, column)
                for word_row in range(group.bits):
                    for token in range(0, tokens.stop, CACHE_LINE_WORDS):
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
            for token in range(0, tokens.stop, CACHE_LINE_WORDS):
                emit.prefetch(emit.scales(layout, ahead, scale_row), token)
    return emit.finish()


@routine
def sum_page(layout: Layout, rows: int, lanes: int, least: int = 1) -> ir.Module:
    """result[row, column, lane] += operand[row * n + token] * scaled level, over each lane's tokens.

    Allotted chunks of fewer bits than `least` are left out.
    """
    emit = _Decoder(lanes)
    weights, tokens = emit.buffer(rows * PAGE), range(0, PAGE, lanes)
    together = emit.accumulators // (2 if rows <= 2 else 4)
    for scale_row, groups in _by_scale(layout):
        scales = emit.scales(layout, emit.source, scale_row)
        for row, token in product(range(rows), tokens):
            emit.store(scaled_weights(emit, scales, row, token), weights, row * PAGE + token)
        for token in range(0, PAGE, CACHE_LINE_WORDS):
            emit.prefetch(emit.scales(layout, emit.ahead, scale_row), token)
        for group, first_row, first_column in emit.chunks(layout, groups, least):
            chunk, next_chunk = emit.at(emit.source, first_row, PAGE), emit.at(emit.ahead, first_row, PAGE)
            result, lines = emit.at(emit.result, first_column, lanes), range(0, group.bits * PAGE, CACHE_LINE_WORDS)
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
    emit = _Decoder(lanes)
    for group, row, column in emit.chunks(layout, layout.groups, least=0):
        with emit.loop(PAGE // lanes) as step:
            page = emit.at(emit.source, step, lanes)
            chunk, scales = emit.at(page, row, PAGE), emit.floats(emit.scales(layout, page, group.scale_row))
            result = emit.at(emit.at(emit.result, step, lanes), emit.ir.mul(column, emit.n))
            for coordinate in range(CHUNK):
                level = emit.level(layout, group, chunk, coordinate, 0)
                emit.store(emit.ir.fmul(level, scales), emit.row(result, coordinate))
    return emit.finish()
