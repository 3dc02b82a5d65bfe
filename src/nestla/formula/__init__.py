"""The formula front door."""
