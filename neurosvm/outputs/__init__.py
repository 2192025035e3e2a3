"""Explicit serialisers for every stored format."""
