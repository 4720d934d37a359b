"""Who holds how many bytes: requests, and the prefixes that they share.

A prompt is taken in *blocks* of a fixed size, and packed after each. So what is stored at a block's end depends on the
tokens up to there and on no others, and any request that begins with those may start from it.

Bytes are counted by their bounds and not as they fall, so that all ranks of a parallel model admit the same requests.
"""

import hashlib
from array import array
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate

from turboquant_hf.format.layout import PAGE, pages_for
from turboquant_hf.kernels.tables import ENDLESS
from turboquant_hf.policy.schedule import LONG_PROMPT
from turboquant_hf.storage.bounds import Bounds
from turboquant_hf.storage.sequences import Sequences


@dataclass(eq=False)
class Prefix:
    """The pages that one block has added to its parent's. They count once, for as long as anything holds them."""

    parent: "Prefix | None"
    length: int
    nbytes: int  # its parents' included
    layers: dict[int, Sequences] = field(default_factory=dict)  # as they were at its end, while it is remembered

    @property
    def own_bytes(self) -> int:
        return self.nbytes - (self.parent.nbytes if self.parent else 0)


@dataclass(eq=False)
class Claim:
    """A request's."""

    prompt_length: int
    digests: list[bytes]  # of the prompt up to each block's end
    nbytes: int = 0  # its prefix's included; 0 until it is admitted
    prefix: Prefix | None = None

    @property
    def own_bytes(self) -> int:
        return self.nbytes - (self.prefix.nbytes if self.prefix else 0)


class _Holders(Counter[Prefix]):
    """How many hold each prefix. One that is held holds its parent."""

    def change(self, prefix: Prefix | None, by: int) -> int:
        """Add or remove a holder. Returns the change in the bytes that are held."""
        nbytes = 0
        while prefix:
            self[prefix] += by
            if self[prefix] != (by > 0):
                break
            if by < 0:
                del self[prefix]
            nbytes, prefix = nbytes + by * prefix.own_bytes, prefix.parent
        return nbytes


class Memory:
    def __init__(self, capacity: int, layers: Sequence[Bounds], block: int, shares: bool, longest: int) -> None:
        self.capacity, self.layers, self.block = capacity, layers, block
        # A sliding layer drops pages that a prefix would have to keep.
        self.shares = shares and all(layer.settings.sliding_window == ENDLESS for layer in layers)
        self.claims: dict[str, Claim] = {}
        self.remembered: OrderedDict[bytes, Prefix] = OrderedDict()
        self.used = self.claimed = 0  # What requests have not claimed is given up when it is needed.
        self._users, self._claimants = _Holders(), _Holders()  # Being remembered is a use, but no claim.
        self._awaited = Counter[bytes]()  # by requests that have not started
        self._bytes_for_pages = lru_cache(2**12)(self._most_bytes)
        self.longest = bisect_right(range(1, longest + 1), capacity, key=self.bytes_for)

    def _most_bytes(self, pages: int) -> int:
        """Until its first fit, a request has up to a page of room."""
        ends = ((layer, min((pages + 1) * PAGE, max(pages * PAGE, layer.first_fit - 1))) for layer in self.layers)
        return sum(layer.while_decoding(0, end) for layer, end in ends)

    def bytes_for(self, length: int) -> int:
        return self._bytes_for_pages(pages_for(length))

    def _tails(self, prefix: Prefix) -> int:
        return sum(layer.tail(prefix.length, is_decoding=self.block < LONG_PROMPT) for layer in self.layers)

    def _change(self, claim: Claim, nbytes: int, prefix: Prefix | None) -> None:
        before, old = claim.own_bytes, claim.prefix
        claim.nbytes, claim.prefix = nbytes, prefix
        self.used += claim.own_bytes - before + self._users.change(prefix, 1) + self._users.change(old, -1)
        self.claimed += claim.own_bytes - before + self._claimants.change(prefix, 1) + self._claimants.change(old, -1)

    def _stop_waiting(self, claim: Claim) -> None:
        for digest in claim.digests:
            self._awaited[digest] -= 1
            if not self._awaited[digest]:
                del self._awaited[digest]

    def _forget(self, digest: bytes) -> None:
        prefix = self.remembered.pop(digest)
        self.used, prefix.layers = self.used - self._tails(prefix) + self._users.change(prefix, -1), {}

    def _make_room(self, nbytes: int, spares: set[bytes] | Counter[bytes]) -> bool:
        """By forgetting prefixes: those that nobody waits for first, and of those the least recently used."""
        if self.used + nbytes > self.capacity:
            for digest in sorted(self.remembered, key=self._awaited.__contains__):
                if digest not in spares and self.used + nbytes > self.capacity:
                    self._forget(digest)
        return self.used + nbytes <= self.capacity

    def expect(self, name: str, prompt: Sequence[int]) -> None:
        """A prompt's last token is always computed, for its logits."""
        if name in self.claims or not prompt:
            raise ValueError(f"request {name} is under way already" if prompt else f"request {name} has no tokens")
        ends = range(self.block, len(prompt) * self.shares, self.block)
        blocks = (array("q", prompt[end - self.block : end]).tobytes() for end in ends)
        _, *digests = accumulate(blocks, lambda past, new: hashlib.sha256(past + new).digest(), initial=b"")
        self.claims[name] = Claim(len(prompt), digests)
        self._awaited.update(digests)

    def missing(self, name: str, length: int) -> int:
        claim = self.claims[name]
        return max(self.bytes_for(max(length, claim.prompt_length)) - claim.nbytes, 0)

    def grow(self, name: str, length: int) -> bool:
        """Claim room for so many tokens, and for the whole prompt at once. Returns whether there is any."""
        claim, missing = self.claims[name], self.missing(name, length)
        if self.claimed + missing > self.capacity:
            return False
        self._make_room(missing, set())
        if not claim.nbytes:
            self._stop_waiting(claim)
        self._change(claim, claim.nbytes + missing, claim.prefix)
        return True

    def start_from_prefix(self, name: str) -> dict[int, Sequences]:
        """Admit a request after its longest known prefix, if there is one and room for the rest. Gives its layers."""
        claim = self.claims[name]
        if claim.nbytes or not (digest := next((x for x in claim.digests[::-1] if x in self.remembered), None)):
            return {}
        self.remembered.move_to_end(digest)
        layers = (prefix := self.remembered[digest]).layers
        self._change(claim, prefix.nbytes, prefix)
        if self.grow(name, 0):
            self._stop_waiting(claim)
            return layers
        self._change(claim, 0, None)
        return {}

    def end_block(self, name: str, length: int) -> dict[int, Sequences] | None:
        """The layers of a prefix that a request is about to complete: to fill if missing, or else to share."""
        claim, (blocks, rest) = self.claims[name], divmod(length, self.block)
        if rest or not 0 < blocks <= len(claim.digests):
            return None
        if not (prefix := self.remembered.get(digest := claim.digests[blocks - 1])):
            prefix = Prefix(claim.prefix, length, sum(layer.history(length) for layer in self.layers))
            if not self._make_room(self._tails(prefix), set() if digest in self._awaited else self._awaited):
                return None
            self.remembered[digest] = prefix
            self.used += self._tails(prefix) + self._users.change(prefix, 1)
        self._change(claim, claim.nbytes, prefix)
        return prefix.layers

    def fork(self, name: str, child: str) -> bool:
        parent = self.claims[name]
        if self.claimed + parent.own_bytes > self.capacity:
            return False
        self._make_room(parent.own_bytes, set())
        self.claims[child] = Claim(parent.prompt_length, [])
        self._change(self.claims[child], parent.nbytes, parent.prefix)
        return True

    def free(self, name: str) -> None:
        if claim := self.claims.pop(name, None):
            if not claim.nbytes:
                self._stop_waiting(claim)
            self._change(claim, 0, None)

    def clear(self) -> None:
        for name in [*self.claims]:
            self.free(name)
        for digest in [*self.remembered]:
            self._forget(digest)
