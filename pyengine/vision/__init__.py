"""The vision half of a model: from a photo to the rows that stand in a prompt for it."""
