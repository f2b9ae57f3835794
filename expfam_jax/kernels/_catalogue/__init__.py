"""The named kernels."""
