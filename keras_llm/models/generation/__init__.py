"""From a method's arguments to the scheduler's requests."""
