"""Scoring a page of keys in bytes. Wide chunks take the query twice, to keep its rounding below their own."""

from collections.abc import Iterator

from llvmlite import ir

from turboquant_hf.format.allotted import ROW, SCALE_ROW
from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import CHUNK, PAGE, Layout
from turboquant_hf.kernels.cpu.emitter import Value
from turboquant_hf.kernels.cpu.forms import Form
from turboquant_hf.kernels.cpu.integers import HALF, Bytes
from turboquant_hf.kernels.cpu.jit import routine

# The operand of `score_page` is a list of passes, which `rounding.passes_of` writes. Each starts with these 32-bit
# fields, which have room for seven rows, then has a vector of the query's bytes for each chunk, step and row.
FIRST_CHUNK, CHUNKS, UNITS, BIASES, HEADER = 0, 1, 2, 9, 16


class _Keys(Bytes):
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
        pairs = [self.level(planes, index) for index in range(HALF)]
        if self.depth == 2:
            yield from ([pair] for pair in pairs)
            return
        orders = [[i for token in self.in_lanes(half) for i in (token, token + self.tokens)] for half in (0, 1)]
        yield from ([self.shuffle(pairs[i : i + 2], order) for order in orders] for i in range(0, HALF, 2))

    def by_token(self, totals: list[Value]) -> list[Value]:
        """What those steps have added up to, as two vectors of floats."""
        order = [*range(self.tokens)] if self.depth == 2 else self.in_lanes(0) + self.in_lanes(1)
        halves = (self.shuffle(totals, map(order.index, range(i, i + self.lanes))) for i in (0, self.lanes))
        return [self.ir.sitofp(half, self.constant(0.0).type) for half in halves]


@routine
def score_page(stated: Layout | None, rows: int, form: Form) -> ir.Module:
    """result[row * n + token] += the products of the query with the scaled levels, for a list of passes."""
    emit = _Keys(stated, form)
    build, steps = emit.ir, CHUNK // form.depth
    current = emit.variable(emit.at(emit.operand, HEADER))
    with emit.loop(emit.integer(emit.operand, 0)):
        header = build.load(current)
        first, chunks = emit.integer(header, FIRST_CHUNK), emit.integer(header, CHUNKS)
        queries, scale_row = emit.at(header, HEADER), emit.planned(first, SCALE_ROW)
        with emit.loop(PAGE // emit.tokens) as block:
            page, ahead, result = (emit.at(x, block, emit.tokens) for x in (emit.source, emit.ahead, emit.result))
            biases = (build.bitcast(emit.splat(header, BIASES + row), emit.zeros().type) for row in range(rows))
            totals = [[emit.variable(bias) for _ in range(form.depth // 2)] for bias in biases]
            with emit.loop(chunks) as index:
                own, chunk = emit.at(queries, index, steps * rows * form.lanes), build.add(first, index)
                words, next_words = (emit.at(x, emit.planned(chunk, ROW), PAGE) for x in (page, ahead))
                for bits in emit.widths(chunk, emit.rungs or range(1, MAX_BITS + 1)):
                    for word in range(bits):
                        emit.prefetch(next_words, word * PAGE)
                    for step, codes in enumerate(emit.key_steps(words, bits)):
                        for row in range(rows):
                            query = emit.load(own, (step * rows + row) * form.lanes)
                            for total, part in zip(totals[row], codes, strict=True):
                                emit.update(total, emit.dot, part, query)
            emit.prefetch(emit.at(ahead, scale_row, PAGE), 0)
            for row in range(rows):
                unit, out = emit.splat(header, UNITS + row), emit.row(result, row)
                for half, sums in enumerate(emit.by_token([build.load(total) for total in totals[row]])):
                    scales = emit.floats(emit.at(page, scale_row, PAGE), token := half * form.lanes)
                    emit.store(emit.fma(build.fmul(sums, unit), scales, emit.load(out, token)), out, token)
        build.store(emit.at(queries, chunks, steps * rows * form.lanes), current)
    return emit.finish()
