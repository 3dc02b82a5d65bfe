"""This package holds the prior precisions Q(θ). They know nothing of rows."""
