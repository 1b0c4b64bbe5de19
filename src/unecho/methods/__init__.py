"""Experiments on a loaded model: margins, mask search, repair, patching, attention scores."""
