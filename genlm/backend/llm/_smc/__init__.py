"""Sequential Monte Carlo, as rounds of the queries that `generate` and `score` make."""
