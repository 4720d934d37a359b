"""Products with plain packed vectors, in Numba. `pages` holds each page's address."""

from turboquant_hf.format.layout import PAGE
from turboquant_hf.kernels.cpu.intrinsics import run
from turboquant_hf.kernels.cpu.jit import kernel
from turboquant_hf.kernels.cpu.loops import Array, fold, take, zeros
from turboquant_hf.kernels.cpu.threads import Team, in_parallel


@kernel
def _score(counter: Array, routine: int, pages: Array, step: int, coded: Array, out: Array) -> None:
    first = take(counter) * step
    while first < len(pages):
        for block in range(len(coded)):
            out[block, :, first * PAGE : (first + step) * PAGE] = 0
            for i in range(first, min(first + step, len(pages))):
                scores, ahead = out[block].ctypes.data + 4 * PAGE * i, pages[min(i + 1, len(pages) - 1)]
                run(routine, pages[i], ahead, coded[block].ctypes.data, scores, out.shape[2], 0)
        first = take(counter) * step


@kernel
def score(team: Team, counter: Array, routine: int, pages: Array, step: int, coded: Array, out: Array) -> None:
    """From [blocks, block, columns] to [blocks, block, tokens], `step` pages at a time."""
    in_parallel(team, _score, (counter, routine, pages, step, coded, out))


@kernel
def _accumulate(counter: Array, routine: int, lanes: int, pages: Array, step: int, weights: Array, out: Array) -> None:
    split = take(counter)
    while split < len(out):
        for block in range(len(weights)):
            sums = zeros(out[split, block].size * lanes)
            for i in range(split * step, min((split + 1) * step, len(pages))):
                own, ahead = weights[block].ctypes.data + 4 * PAGE * i, pages[min(i + 1, len(pages) - 1)]
                run(routine, pages[i], ahead, own, sums.ctypes.data, weights.shape[2], 0)
            fold(sums, out[split, block].reshape(-1))
        split = take(counter)


@kernel
def accumulate(
    team: Team, counter: Array, routine: int, lanes: int, pages: Array, step: int, weights: Array, out: Array
) -> None:
    """From [blocks, block, tokens] to [splits, blocks, block, columns], for splits of `step` pages."""
    in_parallel(team, _accumulate, (counter, routine, lanes, pages, step, weights, out))


@kernel
def unpack(routine: int, words: Array, out: Array) -> None:
    """Pages [pages, rows, PAGE] to scaled levels [columns, tokens]."""
    for page in range(len(words)):
        run(routine, words[page].ctypes.data, 0, 0, out.ctypes.data + 4 * PAGE * page, out.shape[1], 0)
