"""A register is a uint64 for each lane, whatever its type."""

import re

import numpy as np

LANES = np.arange(32)
_GARBAGE = 0x7FC1DEAD7FC1DEAD


class Registers(dict):
    """Literals are read like them."""

    def __missing__(self, name):
        is_literal = re.match(r"-?\d", name)
        value = int(name.rstrip("U").replace("0f", "0x", name.startswith("0f")), 0) if is_literal else _GARBAGE
        self[name] = uniform(value)
        return self[name]


def uniform(value):
    return np.full(len(LANES), value % 2**64, np.uint64)


def dtype_of(kind):
    return np.dtype("u1" if kind == "pred" else {"b": "u", "s": "i"}.get(kind[0], kind[0]) + str(int(kind[1:]) // 8))


def decode(bits, kind):
    """Half floats become float32, and pairs of them two rows."""
    if kind.endswith("x2"):
        return np.stack([decode(bits, kind[:-2]), decode(bits >> 16, kind[:-2])])
    if kind == "bf16":
        return decode(bits << 16, "f32")
    if kind == "tf32":
        return decode(bits & 0xFFFFE000, "f32")
    values = bits.astype(f"u{dtype_of(kind).itemsize}").view(dtype_of(kind))
    return values.astype(np.float32) if kind == "f16" else values


def encode(values, kind):
    if kind.endswith("x2"):
        return encode(values[0], kind[:-2]) | encode(values[1], kind[:-2]) << 16
    if kind == "bf16":
        bits = encode(values, "f32")
        return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    if kind == "tf32":
        return (encode(values, "f32") + 0x1000) & 0xFFFFE000
    values = values.astype(dtype := dtype_of(kind))
    return (values.view(f"u{dtype.itemsize}") if dtype.kind == "f" else values).astype(np.uint64)
