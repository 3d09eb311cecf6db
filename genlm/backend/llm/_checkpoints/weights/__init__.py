"""Reads new weights for a loaded model, and checks them against it."""
