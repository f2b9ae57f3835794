"""Entropy balancing of treatment arms, and the effects that follow."""
