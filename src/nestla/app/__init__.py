"""The command line, YAML documents, run directories and forecast experiments."""
