"""The caller's side of a call: checking its arguments, and waiting for its results."""
