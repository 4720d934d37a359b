"""Loops over vectors that are not packed: exact tokens, means and bases. Each is converted once for all rows."""

from functools import reduce
from itertools import product

import torch
from llvmlite import ir

from turboquant_hf.kernels.cpu.emitter import I64, STORED, Emitter, Value
from turboquant_hf.kernels.cpu.jit import routine

# Bytes. These vectors lie in runs so short that the hardware's own prefetching would hardly have started.
_AHEAD = 2048


def _pieces(width: int, lanes: int) -> list[tuple[int, int]]:
    """Where each register's part of a vector starts, and its length."""
    return [(first, min(lanes, width - first)) for first in range(0, width, lanes)]


def _fetch_ahead(emit: Emitter, start: Value, count: int, dtype: torch.dtype) -> None:
    for i in range(0, count, 64 // dtype.itemsize):
        emit.prefetch(start, i + _AHEAD // dtype.itemsize)


@routine
def dots(dtype: torch.dtype, width: int, rows: int, lanes: int) -> ir.Module:
    """result[row, i] = operand[row] . source[i], for i < n."""
    emit = Emitter(lanes, STORED[dtype])

    def score(first: Value, count: int) -> None:
        _fetch_ahead(emit, emit.at(emit.source, first, width), count * width, dtype)
        sums = dict.fromkeys(product(range(rows), range(count)), emit.constant(0.0))
        for piece in _pieces(width, lanes):
            parts = [emit.floats(emit.at(emit.at(emit.source, first, width), i, width), *piece) for i in range(count)]
            for row, i in sums:
                sums[row, i] = emit.fma(emit.floats(emit.at(emit.operand, row, width), *piece), parts[i], sums[row, i])
        totals = emit.totals([*sums.values()])
        for row in range(rows):
            own = emit.shuffle([totals], range(row * count, (row + 1) * count))
            emit.store(own, emit.at(emit.row(emit.result, row), first))

    whole = emit.ir.udiv(emit.n, I64(together := lanes // max(rows, 4)))
    with emit.loop(whole) as block:
        score(emit.ir.mul(block, I64(together)), together)
    with emit.loop(emit.ir.urem(emit.n, I64(together))) as i:
        score(emit.ir.add(emit.ir.mul(whole, I64(together)), i), 1)
    return emit.finish()


def _sum(
    emit: Emitter, dtype: torch.dtype, width: int, rows: range, pieces: list[tuple[int, int]], skips_zeros: bool
) -> Value:
    """Some columns of `sums`. Returns whether any is NaN."""
    totals = {(row, piece): emit.variable() for row, piece in product(rows, pieces)}
    with emit.loop(emit.n) as i:
        if pieces[0][0] == 0:
            _fetch_ahead(emit, emit.at(emit.source, i, width), width, dtype)
        parts = {piece: emit.floats(emit.at(emit.source, i, width), *piece) for piece in pieces}
        for row in rows:
            weight, zero = emit.splat(emit.row(emit.operand, row), i), emit.constant(0.0)
            for piece, part in parts.items():
                part = emit.ir.select(emit.ir.fcmp_ordered("==", weight, zero), zero, part) if skips_zeros else part
                emit.add_product(totals[row, piece], weight, part)
    for (row, (first, count)), total in totals.items():
        emit.store(emit.shuffle([emit.ir.load(total)], range(count)), emit.result, row * width + first)
    total = emit.total(reduce(emit.ir.fadd, map(emit.ir.load, totals.values())))
    return emit.ir.fcmp_unordered("uno", total, total)


@routine
def sums(dtype: torch.dtype, width: int, rows: int, lanes: int) -> ir.Module:
    """result[row] = sum of operand[row, i] * source[i], for i < n where that weight is not zero."""
    emit, pieces = Emitter(lanes, STORED[dtype]), _pieces(width, lanes)
    for first in range(0, len(pieces), step := max(emit.accumulators // rows, 2)):
        own = (emit, dtype, width, range(rows), pieces[first : first + step])
        # Only a source that is not finite makes the zeros matter.
        with emit.ir.if_then(_sum(*own, skips_zeros=False), likely=False):
            _sum(*own, skips_zeros=True)
    return emit.finish()
