"""Turns a call into a batch, and its answers into results. It runs on the caller's thread."""
