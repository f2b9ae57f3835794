"""What every part shares: the pytree base, errors, array checks and blocked reductions."""
