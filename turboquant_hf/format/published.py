"""TurboQuant as published: a rotation, Lloyd-Max levels and the norm. Outlier channels get their own of each."""

import torch

from turboquant_hf.format.bases import Basis, finished
from turboquant_hf.format.layout import Layout
from turboquant_hf.format.method import Fit, Method
from turboquant_hf.format.moments import Moment, Sample


class Published(Method):
    name = "published"
    scales_each_group = True

    def fit(self, layout: Layout, tokens: Sample, queries: Sample | None, seed: int) -> Fit:
        """With several widths, channels are put in order of size, so that the largest fall in the widest group."""
        if len(layout.index_groups) == 1:
            return Fit()
        sizes = Moment.of(tokens).forms()[1][0].diagonal(dim1=1, dim2=2)
        sizes = torch.nn.functional.pad(sizes, (0, layout.padded - layout.width))
        order = torch.eye(layout.padded, device=sizes.device, dtype=torch.float32)[sizes.argsort(-1, descending=True)]
        return Fit(basis=Basis(finished(layout, order, seed), torch.ones_like(sizes)))
