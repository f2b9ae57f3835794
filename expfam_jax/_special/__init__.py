"""Special functions and samplers that keep their digits, in their derivatives too."""
