"""Each API: the fields of its requests, and the shapes of its answers."""
