# A radius and 3-bit angles, with error signs for keys.
extends: paper
method: polar
key_signs: error
