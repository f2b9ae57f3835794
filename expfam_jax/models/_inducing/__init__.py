"""What ridge regression and Gaussian processes share when a few points stand for all."""
