"""The distributions of single elements. Nothing here knows what a model is."""
