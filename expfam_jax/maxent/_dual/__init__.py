"""The dual of maximum entropy, and the rounds in which it is minimised."""
