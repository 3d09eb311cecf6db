"""What every backend does before a query reaches its engine."""
