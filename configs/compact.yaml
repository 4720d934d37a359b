# 6x smaller than bf16.
extends: default
bits: 2.25
key_signs: none
refined: 64  # the next most attended tokens, in finer codes
