"""Loops over an allotted page that multiply bytes: a code is its own level, so it needs no lookup.

One instruction multiplies 32 or 64 codes by a query, or by weights, rounded to bytes. It also adds up `depth`
neighbours, so those must be coordinates of one token for keys, and tokens of one coordinate for values. Either way the
words are first regrouped into *planes*, in which every byte has its codes at the same bits.

The rounding is kept far below the codes' own: wide keys take the query twice, and wide values are left to floats.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import count, product

from llvmlite import ir

from turboquant_hf.format.allotted import BITS, ROW, SCALE_ROW
from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import CHUNK, PAGE
from turboquant_hf.kernels.cpu import forms
from turboquant_hf.kernels.cpu.emitter import CACHE_LINE_WORDS, F32, I8, I16, I32, I64, Emitter, Value
from turboquant_hf.kernels.cpu.floats import scaled_weights
from turboquant_hf.kernels.cpu.forms import Form
from turboquant_hf.kernels.cpu.jit import routine

# Eight such codes times weights of up to 255 still fit 16 signed bits.
MOST_VALUE_BITS = 4
# The operand of `score_page` is a list of passes, which `rounding.passes_of` writes. Each starts with these 32-bit
# fields, then has a vector of the query's bytes for each chunk, step and row.
FIRST_CHUNK, CHUNKS, UNITS, BIASES, HEADER = 0, 1, 4, 8, 16
_PAIRS = CHUNK // 2
_SIZE = PAGE // 4  # of a byte for each token, in floats
_NATIVE = {
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx512.vpdpbusd.256"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", "avx512.vpdpbusd.512"),
}


class _Bytes(Emitter):
    """Registers pass as vectors of 16-bit words, or of 32-bit ones once widened."""

    def __init__(self, form: Form) -> None:
        super().__init__(form.lanes)
        self.depth, self.tokens = form.depth, 2 * form.lanes  # in a register of words

    def words(self, value: int) -> Value:
        return ir.VectorType(I16, self.tokens)(value)

    def _instruction(self, which: int, element: Value, *args: Value) -> Value:
        """In as many pieces as this CPU needs."""
        lanes = min(self.lanes, forms.native().lanes)
        name, count, returns = f"llvm.x86.{_NATIVE[lanes][which]}", self.lanes // lanes, 32 * lanes // element.width
        pieces = (
            [self.shuffle([x], range(i * x.type.count // count, (i + 1) * x.type.count // count)) for x in args]
            for i in range(count)
        )
        results = [self.call(name, ir.VectorType(element, returns), *each) for each in pieces]
        return self.shuffle(results, range(count * returns))

    def _pair_products(self, unsigned: Value, signed: Value) -> Value:
        return self._instruction(0, I16, self.view(unsigned, I8), self.view(signed, I8))

    def _pair_sums(self, words: Value) -> Value:
        return self._instruction(1, I32, words, self.words(1))

    def zeros(self) -> Value:
        return self.words(0) if self.depth == 2 else self.constant(0)

    def dot(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """Add products of bytes, `depth` to each lane. A total of 16 bits wraps around."""
        if self.depth == 2:
            return self.ir.add(total, self._pair_products(unsigned, signed))
        if forms.native() == (self.lanes, 4):
            return self._instruction(2, I32, total, self.view(unsigned, I32), self.view(signed, I32))
        return self.ir.add(total, self._pair_sums(self._pair_products(unsigned, signed)))

    def summed(self, total: Value) -> Value:
        """As floats, each for four bytes."""
        return self.ir.sitofp(self._pair_sums(total) if self.depth == 2 else total, self.constant(0.0).type)

    def shifted(self, words: Value, left: int, mask: int) -> Value:
        moved = self.ir.shl(words, self.words(left)) if left > 0 else self.ir.lshr(words, self.words(-left))
        return self.ir.and_(moved, self.words(mask))

    def plane(self, first: Value, first_byte: int, second: Value, second_byte: int) -> Value:
        """One byte of the words of each of two chunks, or of two places in one, side by side."""
        low, high = (self.load(x, i // 2 * PAGE, self.tokens) for x, i in ((first, first_byte), (second, second_byte)))
        low, high = self.shifted(low, first_byte % 2 * -8, 0xFF), self.shifted(high, 8 - second_byte % 2 * 8, 0xFF00)
        return self.ir.or_(low, high)

    def codes(self, planes: list[Value]) -> Iterator[Value]:
        """The eight codes in them, each of as many bits as there are planes."""
        bits, both = len(planes), 0x0101
        for index, place in (divmod(code * bits, 8) for code in range(_PAIRS)):
            here = min(bits, 8 - place)
            codes = self.shifted(planes[index], -place, (2**here - 1) * both)
            if here < bits:
                codes = self.ir.or_(codes, self.shifted(planes[index + 1], here, (2**bits - 2**here) * both))
            yield codes

    def in_lanes(self, first: int) -> list[int]:
        """The tokens that an unpacking instruction takes: half of each 16 bytes."""
        return [token for token in range(self.tokens) if token % 8 // 4 == first]

    def key_steps(self, chunk: Value, bits: int) -> Iterator[list[Value]]:
        """For each `depth` coordinates, their codes. `rounding.passes_of` puts the query in the same order."""
        # Where no code crosses a byte, a word is a plane as it is. Otherwise codes that are eight apart pair up.
        planes = [
            self.plane(chunk, i, chunk, i + bits) if 8 % bits else self.load(chunk, i * PAGE, self.tokens)
            for i in range(bits)
        ]
        pairs = list(self.codes(planes))
        if self.depth == 2:
            yield from ([pair] for pair in pairs)
            return
        orders = [[i for token in self.in_lanes(half) for i in (token, token + self.tokens)] for half in (0, 1)]
        yield from ([self.shuffle(pairs[i : i + 2], order) for order in orders] for i in range(0, _PAIRS, 2))

    def by_token(self, totals: list[Value]) -> list[Value]:
        """What those steps have added up to, as two vectors of floats."""
        order = [*range(self.tokens)] if self.depth == 2 else self.in_lanes(0) + self.in_lanes(1)
        halves = (self.shuffle(totals, map(order.index, range(i, i + self.lanes))) for i in (0, self.lanes))
        return [self.ir.sitofp(half, self.constant(0.0).type) for half in halves]


@routine
def score_page(rows: int, form: Form) -> ir.Module:
    """result[row * n + token] += the products of the query with the scaled levels, for a list of passes."""
    emit = _Bytes(form)
    build, steps = emit.ir, CHUNK // form.depth
    scale_row, current = emit.planned(0, SCALE_ROW), emit.variable(emit.at(emit.operand, HEADER))
    with emit.loop(emit.integer(emit.operand, 0)):
        header = build.load(current)
        first, chunks = emit.integer(header, FIRST_CHUNK), emit.integer(header, CHUNKS)
        queries = emit.at(header, HEADER)
        with emit.loop(PAGE // emit.tokens) as block:
            page, ahead, result = (emit.at(x, block, emit.tokens) for x in (emit.source, emit.ahead, emit.result))
            biases = (build.bitcast(emit.splat(header, BIASES + row), emit.zeros().type) for row in range(rows))
            totals = [[emit.variable(bias) for _ in range(form.depth // 2)] for bias in biases]
            with emit.loop(chunks) as index:
                own, chunk = emit.at(queries, index, steps * rows * form.lanes), build.add(first, index)
                words, next_words = (emit.at(x, emit.planned(chunk, ROW), PAGE) for x in (page, ahead))
                for bits in emit.widths(chunk, range(1, MAX_BITS + 1)):
                    for word in range(bits):
                        emit.prefetch(next_words, word * PAGE)
                    for step, codes in enumerate(emit.key_steps(words, bits)):
                        for row in range(rows):
                            query = emit.load(own, (step * rows + row) * form.lanes)
                            for total, part in zip(totals[row], codes, strict=True):
                                build.store(emit.dot(build.load(total), part, query), total)
            emit.prefetch(emit.at(ahead, scale_row, PAGE), 0)
            for row in range(rows):
                unit, out = emit.splat(header, UNITS + row), emit.row(result, row)
                for half, sums in enumerate(emit.by_token([build.load(total) for total in totals[row]])):
                    scales = emit.floats(emit.at(page, scale_row, PAGE), token := half * form.lanes)
                    emit.store(emit.fma(build.fmul(sums, unit), scales, emit.load(out, token)), out, token)
        build.store(emit.at(queries, chunks, steps * rows * form.lanes), current)
    return emit.finish()


def _round_weights(emit: _Bytes, row: Value, out: Value) -> Value:
    """Store a row's scaled weights as bytes, in the order of the planes. Returns their unit, or NaN for a NaN."""
    build, lanes, integers = emit.ir, emit.lanes, emit.constant(0).type
    scales = emit.at(emit.source, emit.planned(0, SCALE_ROW), PAGE)
    weights = [scaled_weights(emit, scales, row, token) for token in range(0, PAGE, lanes)]
    # As unsigned integers, floats that are not negative keep their order, and NaN is the greatest.
    bits = (build.bitcast(each, integers) for each in weights)
    greatest = reduce(lambda a, b: emit.call(f"llvm.umax.v{lanes}i32", integers, a, b), bits, emit.constant(2**27))
    greatest = emit.broadcast(build.bitcast(emit.call(f"llvm.vector.reduce.umax.v{lanes}i32", I32, greatest), F32))
    unit = build.fmul(greatest, emit.constant(1 / 254.99))
    inverse, rounded = build.fdiv(emit.constant(1.0), unit), []
    for index, each in enumerate(weights):
        # Plain rounding would drop all the small weights, whose sum may be large. Dithering keeps it.
        dither = unit.type([(0.5 + (index * lanes + i) * 0.618034) % 1 * 0.999 for i in range(lanes)])
        rounded.append(build.fptosi(emit.fma(each, inverse, dither), integers))
    for first in range(0, len(rounded), 4):
        pairs = [build.or_(rounded[first + i], build.shl(rounded[first + i + 2], emit.constant(8))) for i in (0, 1)]
        words = build.trunc(emit.shuffle(pairs, range(emit.tokens)), emit.words(0).type)
        emit.store(words, out, first // 4 * lanes)
    return unit


def _unpack_values(emit: _Bytes, row: Value, bits: int, codes: Value) -> None:
    """A chunk's, to bytes: [coordinate, token], in the order of the planes."""
    with emit.loop(_SIZE // emit.lanes) as vector:
        first, ahead = (emit.at(emit.at(x, row, PAGE), vector, 2 * emit.tokens) for x in (emit.source, emit.ahead))
        for word, token in product(range(bits), range(0, 2 * emit.tokens, CACHE_LINE_WORDS)):
            emit.prefetch(ahead, word * PAGE + token)
        for half in (0, 1):
            places = range(half * bits, (half + 1) * bits)
            planes = [emit.plane(first, byte, emit.at(first, emit.tokens), byte) for byte in places]
            for coordinate, code in enumerate(emit.codes(planes), half * _PAIRS):
                emit.store(code, emit.at(codes, vector, emit.lanes), coordinate * _SIZE)


@routine
def sum_page(columns: int, rows: int, form: Form) -> ir.Module:
    """result[row, column, lane] += operand[row * n + token] * scale * code, for chunks of up to `MOST_VALUE_BITS`.

    After the last row comes [row, lane], for a code of 1. Weights may not be negative.
    """
    emit = _Bytes(form)
    build, lanes = emit.ir, form.lanes
    weights, units, codes = emit.buffer(rows * _SIZE), emit.buffer(rows * lanes), emit.buffer((CHUNK + 1) * _SIZE)

    def add(row: Value, result: Value, coordinates: range) -> None:
        own = [emit.load(emit.at(weights, row, _SIZE), i) for i in range(0, _SIZE, lanes)]
        unit = emit.load(emit.at(units, row, lanes))
        for place, coordinate in zip(count(0, lanes), coordinates):
            total = emit.zeros()
            for index, each in enumerate(own):
                total = emit.dot(total, each, emit.load(codes, coordinate * _SIZE + index * lanes))
            emit.store(emit.fma(emit.summed(total), unit, emit.load(result, place)), result, place)

    for first in range(0, _SIZE, lanes):
        emit.store(emit.words(0x0101), codes, CHUNK * _SIZE + first)
    with emit.loop(rows) as row:
        emit.store(_round_weights(emit, row, emit.at(weights, row, _SIZE)), emit.at(units, row, lanes))
        add(row, emit.at(emit.at(emit.result, rows * columns * lanes), row, lanes), range(CHUNK, CHUNK + 1))
    for token in range(0, PAGE, CACHE_LINE_WORDS):
        emit.prefetch(emit.at(emit.ahead, emit.planned(0, SCALE_ROW), PAGE), token)
    with emit.loop(columns // CHUNK) as chunk:
        is_narrow = build.icmp_unsigned("<", build.sub(emit.planned(chunk, BITS), I64(1)), I64(MOST_VALUE_BITS))
        with build.if_then(is_narrow):
            for bits in emit.widths(chunk, range(1, MOST_VALUE_BITS + 1)):
                _unpack_values(emit, emit.planned(chunk, ROW), bits, codes)
            with emit.loop(rows) as row:
                add(row, emit.at(emit.at(emit.result, row, columns * lanes), chunk, CHUNK * lanes), range(CHUNK))
    return emit.finish()
