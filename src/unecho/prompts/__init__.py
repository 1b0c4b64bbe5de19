"""Facts, cases, probes and prompts, and the reader of users' files."""
