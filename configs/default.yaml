# 4x smaller than bf16, and more faithful than fp8.
# With no `bits`, the cache allots what 3-bit indices on both sides and the keys' signs add up to: 3.5 a coordinate.
key_signs: error
method: fitted
window: 56  # recent tokens kept exact
pinned: 16  # first and most attended tokens kept exact
