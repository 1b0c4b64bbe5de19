"""The repair of a chat model, trained on the answers that it writes."""
