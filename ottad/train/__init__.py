"""From class folders to a model that is ready to serve."""
