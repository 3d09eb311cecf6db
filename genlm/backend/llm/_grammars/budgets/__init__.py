"""Follows a text through a grammar whose free text has a budget in tokens.

llguidance sees each such part as one virtual token, its *mark*, and we match the free text
ourselves. A token may span its start or its end, and where those are may stay open for a while. So
a position is a few *readings* of the text so far, whose masks are joined.
"""
