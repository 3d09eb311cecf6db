"""Finds GGUF files, and reads their headers and tokenizers without llama.cpp."""
