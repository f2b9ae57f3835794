"""One sample, weighted to the targets of many areas."""
