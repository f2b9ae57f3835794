"""Explicit feature maps, exact and approximate."""
