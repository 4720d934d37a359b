"""Loops over vectors that are not packed: exact tokens, means and bases. Each is converted once for all rows."""

from functools import reduce
from itertools import product

import torch
from llvmlite import ir

from turboquant_hf.kernels.cpu.emitter import F32, I32, STORED, Emitter, Value
from turboquant_hf.kernels.cpu.jit import routine


def _pieces(width: int, lanes: int) -> list[tuple[int, int]]:
    """Where each register's part of a vector starts, and its length."""
    return [(first, min(lanes, width - first)) for first in range(0, width, lanes)]


def _totals(emit: Emitter, vectors: list[Value]) -> Value:
    """Of up to four vectors, in four lanes. Summing them together takes half the shuffles."""

    def pairs(a: Value, b: Value) -> Value:
        evens = [quad + side + i for quad in range(0, emit.lanes, 4) for side in (0, emit.lanes) for i in (0, 2)]
        return emit.ir.fadd(emit.shuffle([a, b], evens), emit.shuffle([a, b], (i + 1 for i in evens)))

    a, b, c, d = (vectors * 4)[:4]
    quads = pairs(pairs(a, b), pairs(c, d))
    return reduce(emit.ir.fadd, (emit.shuffle([quads], range(i, i + 4)) for i in range(0, emit.lanes, 4)))


@routine
def dots(dtype: torch.dtype, width: int, rows: int, lanes: int) -> ir.Module:
    """result[row, i] = operand[row] . source[i], for i < n."""
    emit = Emitter(lanes, STORED[dtype])
    with emit.loop(emit.n) as i:
        sums = [emit.constant(0.0)] * rows
        for piece in _pieces(width, lanes):
            part = emit.floats(emit.at(emit.source, i, width), *piece)
            queries = (emit.floats(emit.at(emit.operand, row, width), *piece) for row in range(rows))
            sums = [emit.fma(query, part, total) for query, total in zip(queries, sums, strict=True)]
        totals = _totals(emit, sums)
        for row in range(rows):
            emit.ir.store(emit.ir.extract_element(totals, I32(row)), emit.at(emit.row(emit.result, row), i))
    return emit.finish()


def _sum(emit: Emitter, width: int, rows: range, pieces: list[tuple[int, int]], skips_zeros: bool) -> Value:
    """Some columns of `sums`. Returns whether any is NaN."""
    totals = {(row, piece): emit.variable() for row, piece in product(rows, pieces)}
    with emit.loop(emit.n) as i:
        parts = {piece: emit.floats(emit.at(emit.source, i, width), *piece) for piece in pieces}
        for row in rows:
            weight, zero = emit.splat(emit.row(emit.operand, row), i), emit.constant(0.0)
            for piece, part in parts.items():
                part = emit.ir.select(emit.ir.fcmp_ordered("==", weight, zero), zero, part) if skips_zeros else part
                emit.add_product(totals[row, piece], weight, part)
    for (row, (first, count)), total in totals.items():
        emit.store(emit.shuffle([emit.ir.load(total)], range(count)), emit.result, row * width + first)
    everything = reduce(emit.ir.fadd, map(emit.ir.load, totals.values()))
    total = emit.call(f"llvm.vector.reduce.fadd.v{emit.lanes}f32", F32, F32(0), everything, fastmath=("reassoc",))
    return emit.ir.fcmp_unordered("uno", total, total)


@routine
def sums(dtype: torch.dtype, width: int, rows: int, lanes: int) -> ir.Module:
    """result[row] = sum of operand[row, i] * source[i], for i < n where that weight is not zero."""
    emit, pieces = Emitter(lanes, STORED[dtype]), _pieces(width, lanes)
    for first in range(0, len(pieces), step := emit.accumulators // rows):
        own = (emit, width, range(rows), pieces[first : first + step])
        # Only a source that is not finite makes the zeros matter.
        with emit.ir.if_then(_sum(*own, skips_zeros=False), likely=False):
            _sum(*own, skips_zeros=True)
    return emit.finish()
