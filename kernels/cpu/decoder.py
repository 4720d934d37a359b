"""From a page's words to vectors of levels and of scales, in floats."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from turboquant_hf.format import polar
from turboquant_hf.format.allotted import ROW, SCALE_ROW
from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import CHUNK, PAGE, Group, Layout
from turboquant_hf.kernels.cpu import forms
from turboquant_hf.kernels.cpu.emitter import F32, I32, I64, Emitter, Value

_PERMUTES = {16: "llvm.x86.avx512.permvar.sf.512", 8: "llvm.x86.avx2.permps"}


class Chunk(NamedTuple):
    group: Group
    row: Value
    column: Value


class Decoder(Emitter):
    """`source` is the page. Tokens are counted from `first`, which is known only at run time."""

    def __init__(self, layout: Layout, lanes: int) -> None:
        super().__init__(lanes)
        self.layout, self.tables = layout, dict[bytes, Value]()
        self.directions = None if layout.method.is_scalar else self._decode_angles()

    def chunks(self, groups: Iterable[Group], least: int = 1) -> Iterator[Chunk]:
        """Loops over chunks of at least so many bits. The caller emits their bodies."""
        for group in groups:
            with self.loop(group.chunks) as index:
                column = self.ir.add(self.ir.mul(index, I64(CHUNK)), I64(group.column))
                if not self.layout.method.is_allotted:
                    yield Chunk(group, self.ir.add(self.ir.mul(index, I64(group.bits)), I64(group.row)), column)
                    continue
                for bits in self.widths(index, range(least, MAX_BITS + 1)):
                    yield Chunk(replace(group, bits=bits), self.planned(index, ROW), column)

    def signs_of(self, chunk: Chunk) -> Chunk:
        """The sketch's chunk for the same coordinates."""
        signs, index = self.layout.groups[-1], self.ir.udiv(chunk.column, I64(CHUNK))
        return Chunk(signs, self.ir.add(index, I64(signs.row)), self.ir.add(chunk.column, I64(signs.column)))

    def _words(self, rows: Value, offset: int) -> Value:
        return self.ir.zext(self.load(rows, offset), self.constant(0).type)

    def _codes(self, chunk: Chunk, coordinate: int, first: Value, token: int) -> Value:
        """In the low bits. Others may be set."""
        rows, bits = self.at(self.at(self.source, first), chunk.row, PAGE), chunk.group.bits
        row, place = divmod(coordinate * bits, 16)
        codes = self.ir.lshr(self._words(rows, row * PAGE + token), self.constant(place))
        if place + bits <= 16:
            return codes
        return self.ir.or_(codes, self.ir.shl(self._words(rows, (row + 1) * PAGE + token), self.constant(16 - place)))

    def _permutes(self, registers: float) -> bool:
        return self.lanes in _PERMUTES and self.lanes <= forms.native().lanes and registers <= 2

    def _looked_up(self, tables: np.ndarray, which: Value, codes: Value) -> Value:
        """In one row of `tables`."""
        build, count, size = self.ir, tables.shape[1], max(tables.shape[1], self.lanes)
        # A permute reads only its index's low bits, so a repeated table needs no mask.
        entries = np.tile(tables, size // count).astype(np.float32).ravel()
        if (key := entries.tobytes()) not in self.tables:
            constant = ir.ArrayType(F32, len(entries))(entries.tolist())
            self.tables[key] = cgutils.global_constant(self.module, f"table{len(self.tables)}", constant)
        table, found = self.at(build.bitcast(self.tables[key], F32.as_pointer()), which, size), self.constant(0.0)
        if self._permutes(size / self.lanes):
            low, *high = (
                self.call(_PERMUTES[self.lanes], found.type, self.load(table, i), codes)
                for i in range(0, size, self.lanes)
            )
            in_high = build.icmp_signed("!=", build.and_(codes, self.constant(self.lanes)), self.constant(0))
            return build.select(in_high, high[0], low) if high else low
        codes = build.and_(codes, self.constant(count - 1))
        for lane in map(I32, range(self.lanes)):
            found = build.insert_element(
                found, build.load(build.gep(table, [build.extract_element(codes, lane)])), lane
            )
        return found

    def _decode_angles(self) -> Value:
        """[padded, PAGE]. A polar coordinate depends on all later ones, so the whole page is decoded first."""
        build, group = self.ir, self.layout.groups[0]
        cosines, tangents = polar.factors(self.layout.padded, group.bits)
        out, tokens = self.buffer((self.layout.padded + 1) * PAGE), range(0, 4 * self.lanes, self.lanes)
        # The last code is unused, and stands for a factor of 1.
        cosines, tangents = np.roll(cosines, -1, 0), np.roll(tangents, -1, 0)
        with self.loop(PAGE // tokens.stop) as block:
            first = build.mul(block, I64(tokens.stop))
            products = {token: self.variable(self.constant(1.0)) for token in tokens}
            with self.loop(group.chunks) as done:
                index = build.sub(I64(group.chunks - 1), done)
                chunk = Chunk(group, build.mul(index, I64(group.bits)), build.mul(index, I64(CHUNK)))
                for coordinate in reversed(range(CHUNK)):
                    angle = build.add(chunk.column, I64(coordinate))
                    for token, product in products.items():
                        codes = self._codes(chunk, coordinate, first, token)
                        self.update(product, build.fmul, self._looked_up(cosines, angle, codes))
                        level = build.fmul(build.load(product), self._looked_up(tangents, angle, codes))
                        self.store(level, self.at(self.at(out, first), angle, PAGE), PAGE + token)
            for token, product in products.items():
                self.store(build.load(product), self.at(out, first), token)
        return out

    def level(self, chunk: Chunk, coordinate: int, first: Value, token: int = 0) -> Value:
        """One coordinate's, for a vector of tokens."""
        build, group, is_even = self.ir, chunk.group, self.layout.method.is_allotted
        if not group.bits:
            return self.constant(0.0)
        if self.directions and not group.column:
            return self.load(self.at(self.at(self.directions, first), chunk.column, PAGE), coordinate * PAGE + token)
        count, codes = 2**group.bits, self._codes(chunk, coordinate, first, token)
        levels = (np.arange(count) + 0.5) / count - 0.5 if is_even else self.layout.codebook(group)
        if count == 2:  # The code is the sign.
            signs = build.xor(build.shl(codes, self.constant(31)), self.view(self.constant(float(levels[0])), I32))
            return self.view(signs, F32)
        if self._permutes(count / self.lanes * (1 + is_even)) or not (is_even or group.shift):
            return self._looked_up(levels[None], I64(0), codes)
        codes = build.sitofp(build.and_(codes, self.constant(count - 1)), self.constant(0.0).type)
        if is_even:
            return self.fma(codes, self.constant(1 / count), self.constant(float(levels[0])))
        step, t = 2.0**-group.shift, build.fsub(codes, self.constant((count - 1) / 2))
        size = self.call(f"llvm.fabs.v{self.lanes}f32", t.type, t)
        return build.fmul(t, self.fma(size, self.constant(group.gain * step**2), self.constant(group.gain * step)))

    def scale_row(self, page: Value, row: int) -> Value:
        if not (method := self.layout.method).is_allotted:
            return self.at(page, row, PAGE)
        return self.at(page, self.ir.lshr(self.planned(0, SCALE_ROW), I64(int(method.has_byte_scales))), PAGE)

    def scales(self, row: int, first: Value, token: int = 0) -> Value:
        scales = self.scale_row(self.at(self.source, first), row)
        if self.layout.method.has_byte_scales:
            return self.byte_scales(scales, token, self.planned(0, SCALE_ROW))
        if self.layout.method.is_scalar:
            return self.floats(scales, token)
        high = self.ir.shl(self._words(scales, PAGE + token), self.constant(16))
        return self.view(self.ir.or_(self._words(scales, token), high), F32)
