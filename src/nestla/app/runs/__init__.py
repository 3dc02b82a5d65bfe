"""The outputs of a run: its directory, its predictions and its report."""
