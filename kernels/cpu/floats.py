"""Loops over a page in floats, for any layout on any CPU."""

from functools import reduce
from itertools import product

from llvmlite import ir

from turboquant_hf.format.layout import CHUNK, PAGE, Layout
from turboquant_hf.kernels.cpu.decoder import Decoder
from turboquant_hf.kernels.cpu.emitter import CACHE_LINE_WORDS, I64
from turboquant_hf.kernels.cpu.jit import routine


@routine
def score_page(layout: Layout, rows: int, lanes: int) -> ir.Module:
    """result[row * n + token] += sum over columns of operand[row, column] * scaled level.

    Polar's signs have their coordinates' scale and operand, so they are added to those levels first.
    """
    emit, has_signs = Decoder(layout, lanes), layout.sketch and not layout.has_projection
    tokens = range(0, emit.together(max(rows, 4)) * lanes, lanes)
    with emit.loop(PAGE // tokens.stop) as block:
        first = emit.ir.mul(block, I64(tokens.stop))
        ahead, result = emit.at(emit.ahead, first), emit.at(emit.result, first)
        for scale_row, groups in layout.by_scale:
            sums = {(row, token): emit.variable() for row in range(rows) for token in tokens}
            for chunk in emit.chunks(layout.index_groups if has_signs else groups):
                parts = [chunk, emit.signs_of(chunk)] if has_signs else [chunk]
                for part, token in product(parts, range(0, tokens.stop, CACHE_LINE_WORDS)):
                    for word_row in range(part.group.bits):
                        emit.prefetch(emit.at(ahead, part.row, PAGE), word_row * PAGE + token)
                for coordinate in range(CHUNK):
                    levels = {
                        token: reduce(emit.ir.fadd, (emit.level(part, coordinate, first, token) for part in parts))
                        for token in tokens
                    }
                    for row in range(rows):
                        query = emit.splat(emit.at(emit.operand, chunk.column), row * layout.columns + coordinate)
                        for token in tokens:
                            emit.add_product(sums[row, token], query, levels[token])
            for (row, token), total in sums.items():
                scales, out = emit.scales(scale_row, first, token), emit.row(result, row)
                emit.store(emit.fma(emit.ir.load(total), scales, emit.load(out, token)), out, token)
            for token in range(0, tokens.stop, CACHE_LINE_WORDS):
                emit.prefetch(emit.scale_row(ahead, scale_row), token)
    return emit.finish()


@routine
def sum_page(layout: Layout, rows: int, lanes: int, least: int = 1) -> ir.Module:
    """result[row, column, lane] += operand[row * n + token] * scaled level, over each lane's tokens.

    Allotted chunks of fewer bits than `least` are left out.
    """
    emit = Decoder(layout, lanes)
    weights, tokens = emit.buffer(rows * PAGE), range(0, PAGE, lanes)
    together = emit.together(rows)
    for scale_row, groups in layout.by_scale:
        for row, token in product(range(rows), tokens):
            own = emit.load(emit.row(emit.operand, row), token)
            emit.store(emit.weighted(own, emit.scales(scale_row, I64(0), token)), weights, row * PAGE + token)
        for token in range(0, PAGE, CACHE_LINE_WORDS):
            emit.prefetch(emit.scale_row(emit.ahead, scale_row), token)
        for chunk in emit.chunks(groups, least):
            result, lines = (
                emit.at(emit.result, chunk.column, lanes),
                range(0, chunk.group.bits * PAGE, CACHE_LINE_WORDS),
            )
            for start in range(0, CHUNK, together):
                for line in lines[start // together :: CHUNK // together]:
                    emit.prefetch(emit.at(emit.ahead, chunk.row, PAGE), line)
                coordinates = range(start, start + together)
                sums = {(row, column): emit.variable() for row in range(rows) for column in coordinates}
                with emit.loop(len(tokens)) as step:
                    first = emit.ir.mul(step, I64(lanes))
                    for coordinate in coordinates:
                        level = emit.level(chunk, coordinate, first)
                        for row in range(rows):
                            emit.add_product(
                                sums[row, coordinate], emit.load(emit.at(weights, first), row * PAGE), level
                            )
                for (row, coordinate), total in sums.items():
                    offset = (row * layout.columns + coordinate) * lanes
                    emit.store(emit.ir.fadd(emit.load(result, offset), emit.ir.load(total)), result, offset)
    return emit.finish()


@routine
def unpack_page(layout: Layout, lanes: int) -> ir.Module:
    """result[column * n + token] = scaled level."""
    emit = Decoder(layout, lanes)
    for chunk in emit.chunks(layout.groups, least=0):
        with emit.loop(PAGE // lanes) as step:
            first = emit.ir.mul(step, I64(lanes))
            scales, result = (
                emit.scales(chunk.group.scale_row, first),
                emit.row(emit.at(emit.result, first), chunk.column),
            )
            for coordinate in range(CHUNK):
                emit.store(emit.ir.fmul(emit.level(chunk, coordinate, first), scales), emit.row(result, coordinate))
    return emit.finish()
