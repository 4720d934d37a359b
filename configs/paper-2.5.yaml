# The published 2.5-bit setting: the largest quarter of the channels gets one bit more than the rest.
extends: paper
key_bits: [2, 1, 1, 1]  # QJL adds one
value_bits: [3, 2, 2, 2]
