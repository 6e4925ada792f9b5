"""JSON Schemas: what a grammar can enforce of one, and the check of a finished value."""
