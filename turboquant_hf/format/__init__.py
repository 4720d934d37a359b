"""What the bytes mean: codebooks, rotations, layouts and the methods."""
