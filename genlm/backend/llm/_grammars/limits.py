"""llguidance's limits, for engines and for the trial alike.

They are far above its own, which refuse valid grammars such as an object with thousands of
optional keys. Time limits guard the engine, and these only end work that has been given up on.
"""

LIMITS = {
    "max_items_in_row": 100_000,
    "step_max_items": 2_000_000,
    "initial_lexer_fuel": 20_000_000,
    "step_lexer_fuel": 10_000_000,
    "max_lexer_states": 250_000,  # each takes a kB or two
    "max_grammar_size": 4_000_000,
    "verbose_errors": True,  # for `Cursor.counters`
}
