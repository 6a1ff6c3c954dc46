"""Options, sampling, and the loop that prefills a cache and decodes from it."""
