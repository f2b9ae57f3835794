"""What only a distribution of one number has: two tails, quantiles and a mode."""
