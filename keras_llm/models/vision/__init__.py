"""Images: the tower's weights, running it, and the ids that carry its features."""
