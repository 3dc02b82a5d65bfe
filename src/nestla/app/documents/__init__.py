"""Reading the YAML documents that describe models, runs and experiments."""
