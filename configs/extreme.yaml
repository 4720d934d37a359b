# 8x smaller than bf16.
extends: compact
bits: 1.67
