"""What a model with `correlation=` answers in its own way, because a row says something of its neighbours."""
