"""From a user's table to features: its columns, their levels, and the terms made of them."""
