"""Maximum entropy over a continuous support, by quadrature."""
