"""How often the answers are right. Every case is model-labelled."""
