"""What a model says: the effect of each term, and contrasts between predictions."""
