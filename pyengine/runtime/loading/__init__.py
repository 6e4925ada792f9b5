"""From a source and its settings to a model that is ready to run."""
