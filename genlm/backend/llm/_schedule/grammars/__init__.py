"""Generation under grammars, inside an engine."""
