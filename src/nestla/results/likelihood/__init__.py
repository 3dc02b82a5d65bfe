"""These modules answer from the likelihood itself: information criteria, its ratios and profiles, and refits."""
