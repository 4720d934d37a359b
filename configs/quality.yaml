# 3.4x smaller than bf16.
extends: default
bits: 4.125
