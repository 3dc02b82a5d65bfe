"""One fitted model, and the faces that the two front doors give it."""
