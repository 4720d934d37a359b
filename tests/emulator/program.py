"""PTX text as a list of instructions."""

import re
from typing import NamedTuple


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list[str]  # The last is its type.
    operands: list[str | list[str]]


def _operand(text):
    return re.findall(r"[^{},\s]+", text) if text.startswith("{") else text


class Program:
    def __init__(self, ptx):
        body = ptx[ptx.index("\n{", ptx.index(".entry")) : ptx.index("-- End function")]
        self.code, self.labels = [], {}
        for statement in re.sub(r"//.*|\.loc\b.*|::cta", "", body).split(";"):
            before, text = re.fullmatch(r"((?:[\s{}]|\$\w+:)*)(.*)", statement, re.DOTALL).groups()
            self.labels |= dict.fromkeys(re.findall(r"\$\w+", before), len(self.code))
            if text and not text.startswith("."):
                guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*)", text, re.DOTALL).groups()
                (name, *modifiers), operands = opcode.split("."), re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)
                self.code.append(Instruction(guard, name, modifiers, [*map(_operand, operands)]))
