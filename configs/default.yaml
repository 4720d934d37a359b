# 4x smaller than bf16, and more faithful than fp8.
key_bits: 3
key_signs: error  # the index and the sign of its error make one nibble
value_bits: 3
method: fitted
window: 56  # recent tokens kept exact
pinned: 16  # first and most attended tokens kept exact
