"""YAML documents: models, runs and experiments, in one vocabulary."""
