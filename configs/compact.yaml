# 6x smaller than bf16.
extends: default
key_bits: [4, 2, 2, 2]  # 2.5 bits on average, most of them where queries look
key_signs: none
value_bits: 2
