# Stated widths that version 0.1.0 tuned for EleutherAI/pythia-410m.
# It applies only when named, and stays for the recipe files that extend it.
extends: default
key_signs: none
layers:
  0: {key_bits: [4, 3, 3, 2], value_bits: 3}
  1: {key_bits: 4, value_bits: 3}
  2: {key_bits: [4, 3, 3, 2], value_bits: 3}
  3: {key_bits: 4, value_bits: 3}
  4: {key_bits: [4, 3, 3, 2], value_bits: 3}
  5: {key_bits: [3, 2, 2, 1], value_bits: 2}
  6: {key_bits: [4, 3, 3, 2], value_bits: 3}
  7: {key_bits: 4, value_bits: 4}
  8: {key_bits: [5, 4], value_bits: 4}
  9: {key_bits: 4, value_bits: 4}
  10: {key_bits: 4, value_bits: 4}
  11: {key_bits: [5, 4], value_bits: 4}
  12: {key_bits: [5, 3, 3, 3], value_bits: 3}
  13: {key_bits: [5, 3, 3, 3], value_bits: 3}
  14: {key_bits: [5, 3, 3, 3], value_bits: 3}
  15: {key_bits: [5, 3, 3, 3], value_bits: 3}
  16: {key_bits: [5, 4], value_bits: 4}
  17: {key_bits: [5, 4], value_bits: 4}
  18: {key_bits: [5, 4], value_bits: 3}
  19: {key_bits: [5, 4], value_bits: 3}
  20: {key_bits: 4, value_bits: 4}
  21: {key_bits: 4, value_bits: 3}
  22: {key_bits: [4, 3, 3, 2], value_bits: 2}
  23: {key_bits: [4, 2, 2, 2], value_bits: 2}
