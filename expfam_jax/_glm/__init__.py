"""Generalised linear models: the least Σᵢ A(ηᵢ) − ηᵢᵀφ(yᵢ) over ηᵢ = Wxᵢ + b."""
