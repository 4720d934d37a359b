# Stated widths that version 0.1.0 tuned for EleutherAI/pythia-1.4b.
# It applies only when named, and stays for the recipe files that extend it.
extends: default
key_signs: none
layers:
  0: {key_bits: [4, 3, 3, 2], value_bits: 3}
  1: {key_bits: [4, 3, 3, 2], value_bits: 3}
  2: {key_bits: [4, 3, 3, 2], value_bits: 3}
  3: {key_bits: [5, 3, 3, 3], value_bits: 3}
  4: {key_bits: 4, value_bits: 4}
  5: {key_bits: [5, 4], value_bits: 4}
  6: {key_bits: [4, 2, 2, 2], value_bits: 3}
  7: {key_bits: [5, 4], value_bits: 4}
  8: {key_bits: [4, 3, 3, 2], value_bits: 3}
  9: {key_bits: [5, 4], value_bits: 4}
  10: {key_bits: 5, value_bits: 5}
  11: {key_bits: [5, 4], value_bits: 5}
  12: {key_bits: 4, value_bits: 4}
  13: {key_bits: [5, 3, 3, 3], value_bits: 4}
  14: {key_bits: 4, value_bits: 4}
  15: {key_bits: [5, 3, 3, 3], value_bits: 4}
  16: {key_bits: [4, 3, 3, 2], value_bits: 3}
  17: {key_bits: [5, 3, 3, 3], value_bits: 3}
  18: {key_bits: [5, 3, 3, 3], value_bits: 3}
  19: {key_bits: [4, 3, 3, 2], value_bits: 3}
  20: {key_bits: [5, 3, 3, 3], value_bits: 3}
  21: {key_bits: [4, 3, 3, 2], value_bits: 2}
  22: {key_bits: [4, 2, 2, 2], value_bits: 2}
  23: {key_bits: 4, value_bits: 2}
