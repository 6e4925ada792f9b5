"""What runs a loaded model: the scheduler, sequence state, prefix reuse and speculation."""
