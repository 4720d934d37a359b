"""Summing pages of values in bytes. Wide chunks are left to floats, since weights have only eight bits.

Sums stay in integer registers over a whole *group* of pages. That costs no precision, since every lane has its own
unit for the weights, and meets as many tokens in a group as one page has.
"""

from functools import partial
from itertools import pairwise, product

from llvmlite import ir

from turboquant_hf.format.allotted import BITS, ROW, SCALE_ROW
from turboquant_hf.format.layout import CHUNK, PAGE, Layout
from turboquant_hf.kernels.cpu.emitter import CACHE_LINE_WORDS, F32, I16, I64, Value
from turboquant_hf.kernels.cpu.forms import Form
from turboquant_hf.kernels.cpu.integers import HALF, Bytes
from turboquant_hf.kernels.cpu.jit import routine
from turboquant_hf.kernels.cpu.ladders import RUNGS

# Eight such codes times weights of up to 255 still fit 16 signed bits.
MOST_VALUE_BITS = 4
_SIZE = PAGE // 4  # of a byte for each token, in floats


class _Values(Bytes):
    """`source` is a count of pages, then for each its address and the first of its tokens among the weights."""

    def __init__(self, stated: Layout | None, rows: int, form: Form) -> None:
        super().__init__(stated, form, I64)
        self.rows, self.group, self.count = rows, form.lanes, self.ir.load(self.source)
        self.scaled, self.weights = self.buffer(self.group * PAGE), self.buffer(self.group * rows * _SIZE)
        self.units, self.weight_sums = self.buffer(rows * self.lanes), self.buffer(rows)
        self.sums = self.buffer(rows * CHUNK * self.lanes)

    def listed(self, first: Value, index: Value, field: int) -> Value:
        index = self.call("llvm.smin.i64", I64, self.ir.add(first, index), self.ir.sub(self.count, I64(1)))
        return self.ir.load(self.at(self.at(self.source, index, 2), 1 + field))

    def page_row(self, first: Value, index: Value, row: Value) -> Value:
        return self.at(self.ir.inttoptr(self.listed(first, index, 0), I16.as_pointer()), row, PAGE)

    def _scale_weights(self, first: Value, pages: Value, row: Value) -> Value:
        """Multiply a row's weights by their tokens' scales. Returns the greatest that each lane will meet, or NaN."""
        build, integers, place = self.ir, self.constant(0).type, self.planned(0, SCALE_ROW)
        scale_row, load = place, self.floats
        if not self.rungs:
            scale_row, load = build.lshr(place, I64(1)), partial(self.byte_scales, place=place)

        def greater(a: Value, b: Value) -> Value:
            """As unsigned integers, floats that are not negative keep their order, and NaN is the greatest."""
            return self.call(f"llvm.umax.v{self.lanes}i32", integers, a, build.bitcast(b, integers))

        greatest = [self.variable(self.constant(2**27)) for _ in range(2)]
        with self.loop(pages) as page:
            weights = self.at(self.row(self.operand, row), self.listed(first, page, 1))
            scales, later = (self.page_row(x, page, scale_row) for x in (first, build.add(first, pages)))
            for token in range(0, PAGE, CACHE_LINE_WORDS):
                self.prefetch(later, token)
            for index, token in enumerate(range(0, PAGE, self.lanes)):
                scaled = self.weighted(self.load(weights, token), load(scales, token))
                self.store(scaled, self.at(self.scaled, page, PAGE), token)
                self.update(greatest[index % 2], greater, scaled)
        evens, odds = (self.shuffle([*map(build.load, greatest)], range(i, self.tokens, 2)) for i in (0, 1))
        return self.view(greater(evens, odds), F32)

    def round_weights(self, first: Value, pages: Value, row: Value) -> None:
        """To bytes, in the order of the planes."""
        build, lanes = self.ir, self.lanes
        unit = build.fmul(self._scale_weights(first, pages, row), self.constant(1 / 254.99))
        self.store(unit, self.at(self.units, row, lanes))
        units = [self.shuffle([unit], (i // 2 for i in range(start, start + lanes))) for start in (0, lanes)]
        inverses, total = [build.fdiv(self.constant(1.0), x) for x in units], self.variable(self.constant(0))
        with self.loop(pages) as page:
            scaled, rounded = self.at(self.scaled, page, PAGE), []
            for index, token in enumerate(range(0, PAGE, lanes)):
                # Plain rounding would drop all the small weights, whose sum may be large. Dithering keeps it.
                dither = unit.type([(0.5 + (token + i) * 0.618034) % 1 * 0.999 for i in range(lanes)])
                exact = self.fma(self.load(scaled, token), inverses[index % 2], dither)
                rounded.append(build.fptosi(exact, self.constant(0).type))
            own, out = self.zeros(), self.at(self.at(self.weights, page, self.rows * _SIZE), row, lanes)
            for start in range(0, len(rounded), 4):
                low, high = (self.shuffle(rounded[i : i + 2], range(self.tokens)) for i in (start, start + 2))
                words = build.trunc(build.or_(low, build.shl(high, high.type(8))), self.words(0).type)
                self.store(words, out, start // 4 * self.rows * lanes)
                own = self.dot(own, words, self.words(0x0101))
            self.update(total, build.add, self.widened(own))
        total = self.total(build.fmul(build.sitofp(build.load(total), unit.type), unit))
        build.store(total, self.at(self.weight_sums, row))

    def sum_codes(self, first: Value, pages: Value, row: Value, bits: int, ahead: tuple[Value, Value]) -> None:
        """Add a chunk's weighted codes to `sums`, as many coordinates at a time as registers allow."""
        build, vectors = self.ir, _SIZE // self.lanes
        together = self.together(self.rows)
        fitting = self.group if self.depth == 4 else min(2**15 // (vectors * 2 * 255 * (2**bits - 1)), self.group)
        lines = range(0, bits * PAGE, CACHE_LINE_WORDS)
        for tile, start in enumerate(range(0, CHUNK, together)):
            coordinates, half = range(start, start + together), start // HALF
            with self.blocks(pages, fitting) as (skipped, count):
                totals = {place: self.variable(self.zeros()) for place in product(range(self.rows), coordinates)}
                with self.loop(count) as index:
                    page = build.add(skipped, index)
                    words, later = self.page_row(first, page, row), self.page_row(ahead[0], page, ahead[1])
                    for line in lines[tile :: CHUNK // together]:
                        self.prefetch(later, line)
                    with self.loop(vectors) as vector:
                        low = self.at(words, vector, 2 * self.tokens)
                        places = range(half * bits, (half + 1) * bits)
                        planes = [self.plane(low, byte, self.at(low, self.tokens), byte) for byte in places]
                        codes = {i: self.level(planes, i % HALF, is_signed=True) for i in coordinates}
                        weights = self.at(
                            self.at(self.weights, page, self.rows * _SIZE), vector, self.rows * self.lanes
                        )
                        for (own, i), total in totals.items():
                            self.update(total, self.dot, self.load(weights, own * self.lanes), codes[i])
                for (own, i), total in totals.items():
                    place, unit = (own * CHUNK + i) * self.lanes, self.load(self.units, own * self.lanes)
                    floats = build.sitofp(self.widened(build.load(total)), unit.type)
                    self.store(self.fma(floats, unit, self.load(self.sums, place)), self.sums, place)

    def hand_over(self, result: Value, row: Value, step: Value) -> None:
        """Add a row of `sums` to a chunk of the result, as levels that are `step` apart, and clear it."""
        build, lanes, sums = self.ir, self.lanes, self.at(self.sums, row, CHUNK * self.lanes)
        lowest = self.fma(step, self.constant(0.5), self.constant(0.0 if self.rungs else -0.5))  # Rungs are signed.
        bias = build.fmul(self.splat(self.weight_sums, row), lowest)
        for start in range(0, CHUNK, lanes):
            codes = self.totals([self.load(sums, i * lanes) for i in range(start, start + lanes)])
            self.store(build.fadd(self.load(result, start), self.fma(codes, step, bias)), result, start)
        self.clear(row)

    def clear(self, row: Value) -> None:
        for i in range(CHUNK):
            self.store(self.constant(0.0), self.at(self.sums, row, CHUNK * self.lanes), i * self.lanes)

    def sum_chunks(self, chunks: int, result: Value, columns: int) -> None:
        """So many from the start of `plan` on, which share a scale."""
        build, last_row = self.ir, self.planned(chunks - 1, ROW)
        with self.blocks(self.count, self.group) as (first, pages):
            with self.loop(self.rows) as row:
                self.round_weights(first, pages, row)
            with self.loop(chunks) as chunk:
                width, start = self.planned(chunk, BITS), self.planned(chunk, ROW)
                with build.if_then(build.icmp_unsigned("<", build.sub(width, I64(1)), I64(MOST_VALUE_BITS))):
                    # While one chunk is summed, the next is fetched: of these pages, or the first of the next group.
                    is_last = build.icmp_signed(">", stop := build.add(start, width), last_row)
                    ahead = (
                        build.select(is_last, build.add(first, pages), first),
                        build.select(is_last, self.planned(0, ROW), stop),
                    )
                    step = self.variable()
                    for bits in self.widths(chunk, self.rungs or range(1, MOST_VALUE_BITS + 1)):
                        self.sum_codes(first, pages, start, bits, ahead)
                        build.store(self.constant(1 / (RUNGS[bits] if self.rungs else 2**bits)), step)
                    with self.loop(self.rows) as row:
                        self.hand_over(self.at(self.at(result, row, columns), chunk, CHUNK), row, build.load(step))


@routine
def sum_pages(stated: Layout | None, columns: int, rows: int, form: Form) -> ir.Module:
    """result[row, column] += operand[row * n + token] * scaled level, for chunks of up to `MOST_VALUE_BITS`.

    Weights may not be negative.
    """
    emit = _Values(stated, rows, form)
    with emit.loop(rows) as row:
        emit.clear(row)
    plan, starts = emit.plan, [groups[0].column for _, groups in stated.by_scale] if stated else [0]
    for start, stop in pairwise([*starts, columns]):
        emit.plan = emit.at(plan, start // CHUNK, 4)
        emit.sum_chunks((stop - start) // CHUNK, emit.at(emit.result, start), columns)
    return emit.finish()
