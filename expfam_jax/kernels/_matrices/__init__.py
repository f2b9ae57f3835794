"""Gram matrices, and their products with vectors."""
