"""The one fit that both front doors share: how it is reached, and what it holds."""
