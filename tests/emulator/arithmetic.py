"""Instructions that each lane executes alone. Each takes its modifiers and its sources' bits, and returns bits."""

import operator

import numpy as np

from emulator.registers import decode, dtype_of, encode

COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
COMPARISONS |= {
    "gtu": lambda a, b: ~(a <= b),
    "ltu": lambda a, b: ~(a >= b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}
ELEMENTWISE = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "max": np.fmax, "min": np.fmin, "rem": np.fmod},
    **{"ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "rcp": np.reciprocal},
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
}
ROUNDINGS = {"rpi": np.ceil, "rmi": np.floor, "rni": np.rint, "rzi": np.trunc}


def _shift(function, kind, bits, count):
    values, count = decode(bits, kind), decode(count, "u32")
    shifted = function(values, np.minimum(count, last := 8 * values.itemsize - 1).astype(values.dtype))
    return encode(shifted if kind[0] == "s" else np.where(count > last, 0, shifted), kind)


def _bit_field(kind, bits, start, count):
    top = decode(bits >> (start & 255) << (spare := 64 - (count & 255)), kind[0] + "64")
    return encode(top >> spare.astype(top.dtype), kind)


def _permute(low, high, selectors):
    result = 0
    for i in range(4):
        selector = selectors >> 4 * i
        byte = (low & 0xFFFFFFFF | high << 32) >> 8 * (selector & 7) & 255
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * i
    return result


def _convert(modifiers, *sources):
    *_, target, kind = modifiers
    values = ROUNDINGS.get(modifiers[0], np.asarray)([decode(bits, kind) for bits in reversed(sources)])
    return encode(values if target.endswith("x2") else values[0], target)


def _long_product(half, kind, a, b, addend=None):
    wide = kind[0] + str(2 * (size := int(kind[1:])))
    product = decode(a, kind).astype(dtype_of(wide)) * decode(b, kind).astype(dtype_of(wide))
    if half == "hi":
        return encode(product >> size, kind)
    return encode(product if addend is None else product + decode(addend, wide), wide)


def compute(name, modifiers, sources):
    kind = modifiers[-1]
    match name:
        case "setp":
            return COMPARISONS[modifiers[0]](*(decode(bits, kind) for bits in sources)).astype(np.uint64)
        case "selp":
            return np.where(sources[2] & 1, *sources[:2])
        case "not":
            return ~sources[0]
        case "shl" | "shr":
            return _shift(operator.lshift if name == "shl" else operator.rshift, kind, *sources)
        case "bfe":
            return _bit_field(kind, *sources)
        case "prmt":
            return _permute(*sources)
        case "cvt":
            return _convert(modifiers, *sources)
        case "mul" | "mad" if modifiers[0] in ("wide", "hi"):
            return _long_product(modifiers[0], kind, *sources)
    return encode(ELEMENTWISE[name](*(decode(bits, kind) for bits in sources)), kind)
