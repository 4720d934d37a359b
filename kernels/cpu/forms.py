"""The forms that the innermost loops can take, and which one this CPU gets."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core import config

VARIABLE = "TURBOQUANT_CPU_LOOPS"


class Form(NamedTuple):
    lanes: int  # floats in a vector
    depth: int = 0  # products of bytes that one instruction adds up; 0 to multiply floats instead


# Best first, each with the features that it needs. AVX2 is enough to run any, in narrower pieces.
FORMS = {
    "avx512-vnni": (Form(16, 4), {"avx512bw", "avx512vnni"}),
    "avx512": (Form(16, 2), {"avx512bw"}),
    "avx2-vnni": (Form(8, 4), {"avx2", "avxvnni"}),
    "avx2": (Form(8, 2), {"avx2"}),
    "portable": (Form(4), set()),
}


@cache
def host() -> tuple[str, str]:
    """The CPU's name and features, unless `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` ask for a lesser one's."""
    flags = llvm.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return config.CPU_NAME or llvm.get_host_cpu_name(), flags


@cache
def features() -> frozenset[str]:
    return frozenset(flag[1:] for flag in host()[1].split(",") if flag.startswith("+"))


@cache
def native() -> Form:
    return next(form for form, needs in FORMS.values() if needs <= features())


def chosen() -> Form:
    """`floats` is the native form without its integers."""
    if not (name := os.environ.get(VARIABLE, "").strip().lower()):
        return native()
    # Bytes are multiplied by x86's own instructions.
    usable = {key: form for key, (form, _) in FORMS.items() if native().depth or not form.depth}
    if name not in (usable := usable | {"floats": Form(native().lanes)}):
        raise ValueError(f"{VARIABLE} must be one of {', '.join(usable)} on this CPU, not {name!r}")
    return usable[name]


def has_matrix_units() -> bool:
    return bool({"amx-bf16", "sme"} & features())
