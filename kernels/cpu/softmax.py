"""Loops over one query's logits, for `n` whole pages of them."""

import math
from functools import reduce

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from turboquant_hf.format.layout import PAGE
from turboquant_hf.kernels.cpu.emitter import F32, Emitter, Value
from turboquant_hf.kernels.cpu.jit import routine

# Where `exponentiate` puts the largest logit, the sum of the weights, and from there on each page's sum.
PEAK, TOTAL, MASSES = range(3)
# 2^x on [-1/2, 1/2], interpolated at Chebyshev's nodes. The relative error is under 3e-7.
_SERIES = Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=Polynomial).coef.tolist()
# A float that this is added to is rounded, and has the exponent of its power of two in its low bits.
_ROUNDER = 1.5 * 2**23 + 127


def _exp(emit: Emitter, x: Value) -> Value:
    """For x of at most 0, or NaN. Results under 2^-60 become zero, before they can turn into slow denormals."""
    build, x = emit.ir, emit.ir.fmul(x, emit.constant(math.log2(math.e)))
    rounded = build.fadd(x, emit.constant(_ROUNDER))
    rest = build.fsub(x, build.fsub(rounded, emit.constant(_ROUNDER)))
    series = reduce(lambda total, term: emit.fma(total, rest, term), map(emit.constant, reversed(_SERIES)))
    power = build.bitcast(build.shl(build.bitcast(rounded, emit.constant(0).type), emit.constant(23)), x.type)
    return build.select(build.fcmp_ordered("<", x, emit.constant(-60.0)), emit.constant(0.0), build.fmul(series, power))


@routine
def exponentiate(lanes: int) -> ir.Module:
    """operand[i] = exp(operand[i] - their maximum). A NaN stays one, and reaches the sums."""
    emit = Emitter(lanes)
    build, tokens, lowest = emit.ir, range(0, PAGE, lanes), emit.constant(-math.inf)

    def greater(known: Value, other: Value) -> Value:
        return build.select(build.fcmp_ordered(">", other, known), other, known)

    peaks = [emit.variable(lowest) for _ in range(4)]
    with emit.loop(emit.n) as page:
        for index, token in enumerate(tokens):
            emit.update(peaks[index % 4], greater, emit.load(emit.at(emit.operand, page, PAGE), token))
    peak = emit.call(f"llvm.vector.reduce.fmax.v{lanes}f32", F32, reduce(greater, map(build.load, peaks)))
    build.store(peak, emit.at(emit.result, PEAK))
    shift = emit.broadcast(build.select(build.fcmp_ordered("==", peak, F32(-math.inf)), F32(0), peak))
    total = emit.variable(F32(0))
    with emit.loop(emit.n) as page:
        scores, sums = emit.at(emit.operand, page, PAGE), emit.constant(0.0)
        for token in tokens:
            emit.store(weights := _exp(emit, build.fsub(emit.load(scores, token), shift)), scores, token)
            sums = build.fadd(sums, weights)
        build.store(mass := emit.total(sums), emit.at(emit.at(emit.result, MASSES), page))
        emit.update(total, build.fadd, mass)
    build.store(build.load(total), emit.at(emit.result, TOTAL))
    return emit.finish()


@routine
def soften(lanes: int) -> ir.Module:
    """operand[i] = cap * tanh(operand[i] / cap), where the cap is `source[0]`."""
    emit = Emitter(lanes, F32)
    build, cap, one = emit.ir, emit.splat(emit.source, 0), emit.constant(1.0)
    slope = build.fdiv(emit.constant(-2.0), cap)
    with emit.loop(build.mul(emit.n, emit.n.type(PAGE // lanes))) as index:
        x = emit.load(scores := emit.at(emit.operand, index, lanes))
        decay = _exp(emit, build.fmul(emit.call(f"llvm.fabs.v{lanes}f32", x.type, x), slope))
        size = build.fmul(cap, build.fdiv(build.fsub(one, decay), build.fadd(one, decay)))
        emit.store(emit.call(f"llvm.copysign.v{lanes}f32", x.type, size, x), scores)
    return emit.finish()
