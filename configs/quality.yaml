# 3.4x smaller than bf16.
extends: default
key_bits: [4, 3, 3, 3]  # the quarter of the fitted coordinates that queries weigh most gets a bit more
value_bits: 4
