"""Jobs that read the outputs of given tokens: scoring, classification and embedding."""
