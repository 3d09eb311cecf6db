"""Reads models, tokenizers and adapters as people save them, for every backend."""
