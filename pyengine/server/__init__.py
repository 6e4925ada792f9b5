"""An OpenAI-compatible server. `app` needs the `server` extra; `settings` does not."""
