"""Sampling error: designs, estimates with their covariance, and intervals."""
