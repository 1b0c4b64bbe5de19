"""The only code that knows transformers: load a model, find its heads, and run it fast."""
