"""Multiplying codes as bytes. An allotted code is its own level, and others look theirs up in `ladders`.

One instruction multiplies 32 or 64 codes by a query, or by weights, rounded to bytes. It also adds up `depth`
neighbours, so those must be coordinates of one token for keys, and tokens of one coordinate for values. Either way the
words are first regrouped into *planes*, in which every byte has its codes at the same bits.
"""

from llvmlite import ir

from turboquant_hf.format.layout import CHUNK, PAGE, Layout
from turboquant_hf.kernels.cpu import forms, ladders
from turboquant_hf.kernels.cpu.emitter import I8, I16, I32, Emitter, Value
from turboquant_hf.kernels.cpu.forms import Form

# So many codes fill whole bytes, whatever their width.
HALF = CHUNK // 2
_NATIVE = {
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx512.vpdpbusd.256", "avx2.pshuf.b"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", "avx512.vpdpbusd.512", "avx512.pshuf.b.512"),
}


class Bytes(Emitter):
    """Registers pass as vectors of 16-bit words, or of 32-bit ones once widened."""

    def __init__(self, layout: Layout | None, form: Form, source: Value = I16) -> None:
        """The layout is that of stated widths, if any."""
        super().__init__(form.lanes, source)
        self.rungs = ladders.of(layout).rungs if layout else {}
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

    def widened(self, total: Value) -> Value:
        """With a lane for each four bytes."""
        return self._pair_sums(total) if self.depth == 2 else total

    def shifted(self, words: Value, left: int, mask: int) -> Value:
        moved = self.ir.shl(words, self.words(left)) if left > 0 else self.ir.lshr(words, self.words(-left))
        return self.ir.and_(moved, self.words(mask))

    def plane(self, first: Value, first_byte: int, second: Value, second_byte: int) -> Value:
        """One byte of the words of each of two chunks, or of two places in one, side by side."""
        low, high = (self.load(x, i // 2 * PAGE, self.tokens) for x, i in ((first, first_byte), (second, second_byte)))
        low, high = self.shifted(low, first_byte % 2 * -8, 0xFF), self.shifted(high, 8 - second_byte % 2 * 8, 0xFF00)
        return self.ir.or_(low, high)

    def level(self, planes: list[Value], index: int, is_signed: bool = False) -> Value:
        """A code, or its rung, which may be counted from the middle of the ladder."""
        code, rungs = self._code(planes, index), self.rungs.get(bits := len(planes))
        if not rungs or (rungs == [0, 1] and not is_signed):
            return code
        entries = [rung - ladders.RUNGS[bits] // 2 * is_signed for rung in rungs]
        table = ir.VectorType(I8, 4 * self.lanes)(entries * (4 * self.lanes >> bits))
        return self.view(self._instruction(3, I8, table, self.view(code, I8)), I16)

    def _code(self, planes: list[Value], index: int) -> Value:
        """One of the `HALF` codes in them, each of as many bits as there are planes."""
        bits, both = len(planes), 0x0101
        plane, place = divmod(index * bits, 8)
        here = min(bits, 8 - place)
        low = self.shifted(planes[plane], -place, (2**here - 1) * both)
        if here == bits:
            return low
        return self.ir.or_(low, self.shifted(planes[plane + 1], here, (2**bits - 2**here) * both))
