"""Options, sampling, constraints, drafts, and the scheduler that reads and decodes rows."""
