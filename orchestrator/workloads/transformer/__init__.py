"""A decoder of the shape of GPT-2, which predicts the next token."""
