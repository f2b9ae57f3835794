"""Mixtures of any family, by EM on sufficient statistics."""
