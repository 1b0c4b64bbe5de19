"""The commands, as Python functions that compose stages."""
