"""The interface between the shared front end and an engine. Any process may import it."""
