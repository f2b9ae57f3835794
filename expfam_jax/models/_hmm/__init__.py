"""Hidden Markov models: a mixture whose components are picked by a chain."""
