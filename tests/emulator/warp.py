"""A warp: its control flow, its memory, and the instructions that its lanes execute together."""

from types import SimpleNamespace

import numpy as np

from emulator.arithmetic import compute
from emulator.registers import LANES, Registers, decode, dtype_of, encode, uniform

# Global memory is this process's own, from the first address that NumPy allows.
_START = 4096
_GLOBAL = np.asarray(SimpleNamespace(__array_interface__={"shape": (2**47,), "typestr": "u1", "data": (_START, False)}))
_TOGETHER = {"bar", "shfl", "redux", "mma", "ldmatrix", "stmatrix"}
_REDUCTIONS = {"max": np.maximum, "min": np.minimum, "add": np.add, "or": np.bitwise_or}
# A lane's place in a fragment of 8 rows.
_ROW, _COLUMN = divmod(LANES, 4)


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _binade(x, least=-126):
    """The power of two that a float's exponent stands for, or 0."""
    return np.ldexp((x != 0) * 1.0, np.maximum(np.frexp(x)[1] - 1, least))


def _cut(x, step):
    return np.trunc(x / (step := np.maximum(step, 2.0**-300))) * step


class Warp:
    def __init__(self, program, parameters, shared, grid, block, index):
        self.program, self.parameters, self.shared = program, parameters, shared
        self.registers = Registers({"%tid.x": uniform(32 * index) + LANES.astype(np.uint64), "global_smem": uniform(0)})
        for axis, place, size in zip("xyz", block, grid, strict=True):
            self.registers |= {f"%ctaid.{axis}": uniform(place), f"%nctaid.{axis}": uniform(size)}
        self.waiting = {0: LANES >= 0}  # lanes, by their next instruction
        self.active = LANES >= 0

    def _send(self, lanes, place):
        if lanes.any():
            self.waiting[place] = lanes | self.waiting.get(place, False)

    def run(self):
        """Yields at each barrier. Lanes that have diverged meet again before anything that needs them all."""
        while self.waiting:
            place = min(self.waiting, key=lambda place: (self.program.code[place].name in _TOGETHER, place))
            guard, name, modifiers, operands = self.program.code[place]
            self.active = lanes = self.waiting.pop(place)
            if guard:
                self.active = lanes & ((self.registers[guard.lstrip("!")] & 1) != guard.startswith("!"))
            self._send(lanes & ~self.active if name in ("bra", "ret") else lanes, place + 1)
            if name == "bra":
                self._send(self.active, self.program.labels[operands[0]])
            elif name == "bar" and modifiers[0] != "warp":
                yield True
            elif method := getattr(self, f"_{name}", None):
                method(modifiers, *operands)
            elif name not in ("ret", "bar"):
                self._write(operands[0], compute(name, modifiers, [self.registers[x] for x in operands[1:]]))

    def _write(self, register, bits):
        self.registers[register] = np.where(self.active, bits, self.registers[register])

    def _locate(self, modifiers, operand):
        address = sum(self.registers[term.strip()] for term in operand[1:-1].split("+"))
        return (self.shared, decode(address, "s32")) if "shared" in modifiers else (_GLOBAL, address - _START)

    def _bytes(self, modifiers, operand, count):
        """A memory, and the active lanes' indices in it."""
        (memory, starts), size = self._locate(modifiers, operand), count * dtype_of(modifiers[-1]).itemsize
        assert not (starts[self.active] % size).any(), "misaligned"
        return memory, starts[self.active, None].astype(np.int64) + np.arange(size)

    def _ld(self, modifiers, targets, source):
        targets, kind = _listed(targets), modifiers[-1]
        values = np.zeros((len(LANES), len(targets)), dtype_of(kind))
        if modifiers[0] == "param":
            index, _, offset = source[1:-1].rpartition("_")[2].partition("+")
            values[:, 0] = decode(uniform(self.parameters[int(index)] >> 8 * int(offset or 0)), kind)
        else:
            memory, indices = self._bytes(modifiers, source, len(targets))
            values[self.active] = memory[indices].view(values.dtype)
        for target, column in zip(targets, values.T, strict=True):
            self._write(target, encode(column, kind))

    def _st(self, modifiers, target, sources):
        values = np.stack([decode(self.registers[source], modifiers[-1]) for source in _listed(sources)], 1)
        memory, indices = self._bytes(modifiers, target, values.shape[1])
        memory[indices] = values[self.active].view(np.uint8)

    def _red(self, modifiers, target, source):
        assert modifiers[-2:] == ["add", "u64"]
        memory, indices = self._bytes(modifiers, target, 1)
        for own, addend in zip(indices, self.registers[source][self.active], strict=True):
            memory[own] = (memory[own].view(np.uint64) + addend).view(np.uint8)

    def _atom(self, modifiers, result, target, source):
        self._ld(modifiers, result, target)
        self._red(modifiers, target, source)

    def _mov(self, modifiers, targets, sources):
        """It also packs and unpacks."""
        targets, sources = _listed(targets), _listed(sources)
        if len(targets) == len(sources):
            return self._write(targets[0], self.registers[sources[0]])
        size = int(modifiers[-1][1:]) // max(len(targets), len(sources))
        parts = [self.registers[source] >> size * i & 2**size - 1 for source in sources for i in range(len(targets))]
        if len(sources) > 1:
            parts = [sum(part << size * i for i, part in enumerate(parts))]
        for target, part in zip(targets, parts, strict=True):
            self._write(target, part)

    def _shfl(self, modifiers, target, source, which, *_):
        other = decode(self.registers[which], "s32") & 31
        lanes = {"bfly": LANES ^ other, "idx": other, "up": np.where(other <= LANES, LANES - other, LANES)}
        self._write(target, self.registers[source][lanes[modifiers[1]]])

    def _redux(self, modifiers, target, source, _):
        values = decode(self.registers[source], modifiers[-1])
        self._write(target, encode(_REDUCTIONS[modifiers[1]].reduce(values, keepdims=True), modifiers[-1]))

    def _fragment(self, modifiers, rows, index):
        """Where the two halves of each lane's register are, among the shared half words."""
        starts = self._locate(modifiers, rows)[1][8 * index :] // 2
        places = ((2 * _COLUMN + half, _ROW) if "trans" in modifiers else (_ROW, 2 * _COLUMN + half) for half in (0, 1))
        return np.stack([starts[row] + column for row, column in places], 1)

    def _ldmatrix(self, modifiers, targets, rows):
        halves = [self.shared.view(np.uint16)[self._fragment(modifiers, rows, i)] for i in range(len(targets))]
        for target, pairs in zip(targets, halves, strict=True):
            self._write(target, encode(pairs.view(np.uint32)[:, 0], "u32"))

    def _stmatrix(self, modifiers, rows, sources):
        for index, source in enumerate(sources):
            pairs = decode(self.registers[source], "u32")[:, None].view(np.uint16)
            self.shared.view(np.uint16)[self._fragment(modifiers, rows, index)] = pairs

    def _tile(self, register, kind):
        """[8, elements in 16 bytes]"""
        bits = self.registers[register]
        return (decode(bits, kind) if kind == "tf32" else decode(bits, kind + "x2").T).reshape(8, -1).astype(np.float64)

    def _mma(self, modifiers, targets, left, right, addends):
        """Tensor cores align terms by their operands' exponents, and cut them and the sum off toward zero."""
        a, b = ([self._tile(register, modifiers[-2]) for register in side] for side in (left, right))
        a, b, least = np.block([a[0::2], a[1::2]]), np.hstack(b), -14 if modifiers[-2] == "f16" else -126
        for i, addend in enumerate([decode(self.registers[x], "f32").astype(np.float64)[:, None] for x in addends]):
            own, other = a[_ROW + i // 2 * 8], b[2 * _COLUMN + i % 2]
            sizes = np.hstack([_binade(own, least) * _binade(other, least), _binade(addend)]).max(1, keepdims=True)
            total = _cut(np.hstack([own * other, addend]), sizes * 2.0**-24).sum(1)
            self._write(targets[i], encode(_cut(total, _binade(total) * 2.0**-23), "f32"))
