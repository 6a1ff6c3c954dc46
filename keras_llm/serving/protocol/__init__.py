"""HTTP that every API shares: bodies, errors, event streams and who may call."""
