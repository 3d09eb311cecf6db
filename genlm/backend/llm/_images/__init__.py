"""Turns images into the embeddings that engines take, by transformers' processor and tower."""
