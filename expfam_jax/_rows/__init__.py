"""Rows of features: how they are stored, read a block at a time, summed over and whitened."""
