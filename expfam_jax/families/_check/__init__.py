"""The Monte Carlo check of a family's A against its sampler."""
