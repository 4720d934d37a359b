"""Attention layers in a saved file. docs/saved-caches.md defines the formats."""
