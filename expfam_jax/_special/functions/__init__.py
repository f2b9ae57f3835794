"""Special functions that keep their digits, in their derivatives too."""
