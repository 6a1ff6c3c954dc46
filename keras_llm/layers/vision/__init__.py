"""The vision tower. Its blocks, attention, norms and MLPs are the text model's own classes."""
