"""Turning a batch's waiting tokens into runs of pages. Rows that pack the same pages in one layout share a launch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.format.bases import Basis, Encoder, encoder_for, plain_basis
from turboquant_hf.format.layout import PAGE, Layout
from turboquant_hf.format.moments import grouped, mean
from turboquant_hf.policy.visibility import or_all
from turboquant_hf.storage.batches import Job, at_once
from turboquant_hf.storage.history import RUN_PAGES, Run, Segment, run_pages
from turboquant_hf.storage.pool import Block, Spec, write
from turboquant_hf.storage.tails import Tails

# Pages encoded at once, which bounds the float32 copy that a long prompt needs.
_BLOCK = 2 * RUN_PAGES
# Words of a batch that each element of such a copy stands for, so that a CPU's stay in its cache.
_FLOAT_COPY = 8


class Piece(NamedTuple):
    job: int
    pages: range
    segment: Segment[Block]
    unfinished: Run[Block] | None  # the page's first part, if a crop has cut it


def _stacked(blocks: Sequence[Block | None]) -> Tensor:
    return torch.stack([block.tensor for block in blocks if block])


class Encoding:
    def __init__(self, jobs: Sequence[Job], tails: Tails) -> None:
        self.jobs, self.tails, self.start, self.layer = jobs, tails, jobs[0].row.history.end, jobs[0].layer
        self._encoders: dict[tuple[object, ...], Encoder] = {}
        self._centres: dict[tuple[object, ...], Tensor] = {}

    def encoder(self, side: int, layout: Layout, segments: Sequence[Segment[Block]]) -> Encoder:
        """For segments whose bases are all of one shape, or all the plain rotation."""
        frames = [segment.frames[side] for segment in segments]
        if (key := tuple(frames) if frames[0].basis else (layout,)) not in self._encoders:
            if frames[0].basis:
                basis = Basis(
                    _stacked([frame.basis for frame in frames]), _stacked([frame.importance for frame in frames])
                )
            else:
                basis = Basis(*(x[None] for x in plain_basis(layout, self.layer.geometry.seed, self.layer.device)))
            self._encoders[key] = encoder_for(layout, basis, max(x.page_rows[side] for x in segments))
        return self._encoders[key]

    def centre(self, side: int, segments: Sequence[Segment[Block]]) -> Tensor:
        """[segments, heads, padded], for a side whose pages have no means of their own."""
        if (key := tuple(segment.frames[side].mean for segment in segments)) not in self._centres:
            self._centres[key] = _stacked(key)
        return self._centres[key]

    def _allocate(self, piece: Piece) -> list[Run[Block]]:
        layer, runs = self.jobs[piece.job].layer, []
        step = run_pages(layer.geometry)
        for count in (len(piece.pages[first : first + step]) for first in range(0, len(piece.pages), step)):
            codes, means = list[Spec | None](), list[Spec | None]()
            for side, (heads, _, _, layout) in enumerate(layer.geometry.sides):
                is_coded = layout and not piece.segment.is_blank
                page = piece.segment.page_shape(side, heads, layout) if layout and is_coded else None
                codes.append(page and ((count, *page), torch.int16))
                if layout and is_coded and layout.method.is_adaptive:
                    means.append(((-(-count // self._mean_pages(piece)), heads, layout.padded), torch.bfloat16))
                else:
                    means.append(None)
            wanted: Run[Spec] = Run(Segment(()), count, tuple(codes), tuple(means))
            runs.append(wanted.with_parts(layer.pool.allocate, piece.segment, count))
        return runs

    def _of_jobs(self, x: Tensor, pieces: Sequence[Piece]) -> Tensor:
        """Their rows of a tensor of the whole batch."""
        first, count = pieces[0].job, len(pieces)
        if pieces[-1].job == first + count - 1:
            return x[first : first + count]
        return torch.stack([x[piece.job] for piece in pieces])

    def _mean_pages(self, piece: Piece) -> int:
        layer = self.jobs[piece.job].layer
        return layer.settings.mean_pages(layer.geometry)

    def _means(self, side: int, layout: Layout, pieces: Sequence[Piece], vectors: Tensor, typical: Tensor) -> Tensor:
        """[jobs, heads, pages, padded]."""
        if not layout.method.is_adaptive:
            centre = self.centre(side, [piece.segment for piece in pieces])
            return centre[:, :, None].expand(-1, -1, len(pieces[0].pages), -1)
        if pieces[0].unfinished:
            return _stacked([piece.unfinished.means[side] for piece in pieces if piece.unfinished]).transpose(1, 2)
        shared, pages = self._mean_pages(pieces[0]), len(pieces[0].pages)
        step = shared * PAGE * at_once(self.layer, _FLOAT_COPY * vectors[:, :, : shared * PAGE].numel())
        parts = zip(vectors.split(step, 2), self._of_jobs(typical, pieces).split(step, 1), strict=True)
        means = [mean(own, or_all(valid)) for x, flags in parts for own, valid in grouped(x, flags, shared * PAGE)]
        joined = torch.cat(means, 2) if len(means) > 1 else means[0]
        return joined[:, :, :, None].expand(-1, -1, -1, shared, -1).flatten(2, 3)[:, :, :pages]

    def _encode(
        self, side: int, layout: Layout, pieces: Sequence[Piece], runs: list[Run[Block]], is_typical: Tensor
    ) -> None:
        start, stop = max(pieces[0].pages[0] * PAGE, self.start), pieces[0].pages.stop * PAGE
        vectors, kept = self._of_jobs(self.tails.recent(side, start, stop), pieces), start % PAGE
        vectors = pad(vectors, (0, 0, kept, 0)) if kept else vectors
        means = self._means(side, layout, pieces, vectors, is_typical[:, start - self.start : stop - self.start])
        encoder = self.encoder(side, layout, [piece.segment for piece in pieces])
        words = self.layer.backend.encode(layout, vectors, means, encoder)
        for index, piece in enumerate(pieces if kept else ()):  # A token is packed once.
            if earlier := piece.unfinished and piece.unfinished.codes[side]:
                words[:, index, :, : earlier.shape[2], :kept] = earlier.tensor[..., :kept]
        sizes, targets = [run.pages for run in runs], [codes for run in runs if (codes := run.codes[side])]
        parts = words.transpose(0, 1).flatten(0, 1).split(sizes)
        write(targets, [part[:, :, : target.shape[2]] for part, target in zip(parts, targets, strict=True)])
        if layout.method.is_adaptive:
            targets = [own for run in runs if (own := run.means[side])]
            distinct = means[:, :, :: self._mean_pages(pieces[0])].transpose(1, 2).flatten(0, 1)
            write(targets, distinct.split([target.shape[0] for target in targets]))

    def runs(self, pieces: Sequence[Piece], is_typical: Tensor) -> list[list[Run[Block]]]:
        """Each job's, from pieces that come in order. `is_typical` is [jobs, waiting tokens]."""
        runs: list[list[Run[Block]]] = [[] for _ in self.jobs]
        launches: dict[tuple[int, Layout, range, object], tuple[list[Piece], list[Run[Block]]]] = defaultdict(
            lambda: ([], [])
        )
        for whole in pieces:
            for piece in (
                whole._replace(pages=whole.pages[i : i + _BLOCK]) for i in range(0, len(whole.pages), _BLOCK)
            ):
                runs[piece.job] += (own := self._allocate(piece))
                for side, (*_, layout) in enumerate(self.jobs[piece.job].layer.geometry.sides):
                    if layout and not piece.segment.is_blank:
                        basis = piece.segment.frames[side].basis
                        kind = basis and basis.shape, self._mean_pages(piece)
                        alike, targets = launches[side, layout, piece.pages, kind]
                        alike.append(piece)
                        targets += own
        for (side, layout, *_), (alike, targets) in launches.items():
            self._encode(side, layout, alike, targets, is_typical)
        return runs
