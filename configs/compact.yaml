# 6x smaller than bf16.
extends: default
bits: 2.25
key_signs: none
pinned: 48
