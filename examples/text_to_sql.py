"""Text to SQL. A grammar keeps to the syntax, and a potential runs each query on SQLite.

The result is the model's distribution over the queries that run and find something.

Usage: python examples/text_to_sql.py [BACKEND]
"""

import math
import sqlite3
import sys
import time

from genlm.backend import Grammar, load_model_by_name

TABLE = "CREATE TABLE cities (name TEXT, country TEXT, population INTEGER);"
ROWS = [("Rome", "Italy", 2_750_000), ("Milan", "Italy", 1_370_000), ("Lyon", "France", 520_000)]
PROMPT = f"""{TABLE}
-- The population of Lyon
SELECT population FROM cities WHERE name = 'Lyon';
-- The names of the cities in Italy
"""
SQL = r"""
start: "SELECT " NAME " FROM " NAME (" WHERE " NAME " " TEST " " VALUE)? ";"
NAME: /[a-z_]{1,12}/
TEST: "=" | "<" | ">"
VALUE: /[0-9]{1,9}|'[A-Za-z ]{1,12}'/
"""
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}


def make_database():
    database = sqlite3.connect(":memory:")
    with database:
        database.execute(TABLE)
        database.executemany("INSERT INTO cities VALUES (?, ?, ?)", ROWS)
    return database


def run_query(database, query, seconds=0.2):
    """A query's first rows. None if it fails, would do more than read, or takes too long."""
    deadline = time.monotonic() + seconds
    database.set_authorizer(
        lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY
    )
    database.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)  # bytes in one value
    try:
        return database.execute(query).fetchmany(10)
    except sqlite3.Error:
        return None


def main(backend=None):
    database = make_database()

    def finds_rows(particles):
        return [0 if run_query(database, particle.text) else -math.inf for particle in particles]

    with load_model_by_name("HuggingFaceTB/SmolLM2-135M", backend) as lm:
        prompt, grammar = lm.tokenizer.encode(PROMPT), Grammar.lark(SQL)
        posterior = lm.smc_sync(
            prompt, 32, particles=16, grammar=grammar, potential=finds_rows, stop="\n", seed=0
        )
    print(posterior)
    for query in posterior.probabilities:
        print(query, "gives", run_query(database, query))


if __name__ == "__main__":
    main(*sys.argv[1:])
