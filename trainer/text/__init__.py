"""Text: files as rows, rows as tokens, and the models and tasks that learn from them."""
