"""Survey weights, and estimates from them."""
