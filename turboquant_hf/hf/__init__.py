"""The adapter to transformers. Nothing else in the library imports it."""
