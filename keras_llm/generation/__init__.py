"""Options, sampling, constraints, drafts, and the scheduler that prefills and decodes."""
