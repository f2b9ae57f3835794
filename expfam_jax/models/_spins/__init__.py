"""Fitting Ising and Potts models of any size."""
