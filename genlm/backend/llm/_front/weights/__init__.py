"""New weights for a loaded model: reading them, checking them, and putting them in place."""
