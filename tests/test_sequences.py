"""Rows that join, fork, crop and leave, against a dense model of the same bytes."""

import pytest
import torch
from dense import decode, sdpa_by_row
from helpers import DEVICE, FINE, error, randn
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.kernels.tables import ENDLESS, Queries
from turboquant_hf.storage.pool import PagePool, Reserve
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.upkeep import upkeep


class RaggedRows(RuleBasedStateMachine):
    @initialize(window=st.sampled_from([ENDLESS, ENDLESS, 300]))
    def start(self, window):
        nothing = randn(1, 2, 0, 16)
        self.layer = Sequences.like(Settings(FINE, window, has_queries=True), nothing, nothing)
        self.given = [randn(2, 2, 0, 16)]  # each row's keys and values

    def rows(self):
        return st.integers(0, len(self.given) - 1)

    @rule(data=st.data(), sizes=st.sampled_from([(0, 1), (0, 1, 3, 16), (1, 60, 300)]))
    def step(self, data, sizes):
        counts = [data.draw(st.sampled_from(sizes)) for _ in self.given]
        counts[0] = max(counts[0], 1)
        layer, new, query = self.layer, randn(2, 1, 2, sum(counts), 16), randn(1, 4, sum(counts), 16)
        self.given = [torch.cat(pair, 2) for pair in zip(self.given, new[:, 0].split(counts, 2), strict=True)]
        upkeep([layer], counts)
        starts = layer.append(*new, counts)
        out = layer.backend.attend(layer.tables, Queries(query, max(counts), 0, layer.length, 0.25, None, starts, True))
        held = (decode(layer, side) for side in (KEYS, VALUES))
        assert error(out, sdpa_by_row(query, *held, counts, 0.25, layer.settings.sliding_window)) < (
            1e-5 if DEVICE == "cpu" else 2e-3
        )

    @precondition(lambda self: len(self.given) < 4)
    @rule()
    def join(self):
        self.layer.join(1)
        self.given.append(randn(2, 2, 0, 16))

    @rule(data=st.data())
    def fork_leave_and_reorder(self, data):
        chosen = data.draw(st.lists(self.rows(), min_size=1, max_size=4))
        self.layer.select(chosen)
        self.given = [self.given[row] for row in chosen]

    @rule(data=st.data(), count=st.integers(1, 400))
    def crop(self, data, count):
        row, lengths = data.draw(self.rows()), self.layer.lengths
        lengths[row] = max(lengths[row] - count, 0)
        try:
            self.layer.crop(lengths)
        except ValueError:
            assert self.layer.settings.sliding_window < ENDLESS
        else:
            self.given[row] = self.given[row][:, :, : lengths[row]]

    @invariant()
    def holds_every_token(self):
        layer = self.layer
        assert layer.lengths == layer.tables.lengths[:, 0].tolist() == [x.shape[2] for x in self.given]
        for side in (KEYS, VALUES):
            for held, given in zip(decode(layer, side), self.given, strict=True):
                errors = (held - given[side])[:, layer.settings.visible_from(held.shape[1]) :].norm(dim=-1)
                assert (errors < 0.6).all()


TestRaggedRows = RaggedRows.TestCase
TestRaggedRows.settings = settings(
    max_examples=40, stateful_step_count=30, derandomize=True, deadline=None, database=None
)


@pytest.mark.parametrize("seed", range(3))
def test_a_reserve_never_hands_out_a_row_twice_and_gets_them_all_back(seed):
    pool, blocks, generator = PagePool(torch.device(DEVICE)), [], torch.Generator().manual_seed(seed)
    pool.reserve = Reserve(60, pool.device)
    for size, victim in torch.randint(1, 12, (300, 2), generator=generator).tolist():
        blocks += pool.store([torch.full((64 * size,), len(blocks) + size / 16, device=DEVICE)])
        blocks[-1].tensor.fill_(blocks[-1].address % 9973)
        del blocks[victim : victim + 2]
        assert all((block.tensor == block.address % 9973).all() for block in blocks)
    blocks.clear()
    assert pool.allocate([((60 * 64,), torch.float32)])[0].slab is pool.reserve
