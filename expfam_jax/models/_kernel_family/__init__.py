"""The exponential family whose statistic is a kernel's feature map."""
