# 3.5x smaller than bf16.
extends: default
bits: 4.125
