"""An array scaled to given margins: A = Σ seed · exp(Σ multipliers), with no matrix of features."""
