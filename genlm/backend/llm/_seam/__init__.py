"""What crosses between the batcher and an engine. Any process may import it."""
