"""The repair of a base model, trained on how it completes statements."""
