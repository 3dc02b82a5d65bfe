"""The formula language. Text becomes a tree that we interpret, so a formula can run no code."""
