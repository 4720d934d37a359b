# A radius and 3-bit angles, with error signs for keys. It attends through the PyTorch reference.
extends: paper
method: polar
key_signs: error
