"""Ollama's API, as a translation into the calls that OpenAI's makes."""
