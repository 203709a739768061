"""From the command's config to a model and data."""
