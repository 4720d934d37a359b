# The published 3.5-bit setting: the largest quarter of the channels gets one bit more than the rest.
extends: paper
key_bits: [3, 2, 2, 2]  # QJL adds one
value_bits: [4, 3, 3, 3]
