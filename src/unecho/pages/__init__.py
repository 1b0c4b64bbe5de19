"""Reports, drawn from the saved tables alone."""
