"""One model for many processes: the server, the engine of `RemoteLM`, and what they send."""
