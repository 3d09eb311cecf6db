"""The queue of calls, the `Engine` interface, and the order of an engine's work."""
