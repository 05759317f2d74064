"""Names the characters that a web page or a word processor puts in place of dashes, quotes and spaces.

They look right on the screen, so a message that only quoted the word would not help.
"""

DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"
QUOTES = "\u201c\u201d\u201e\u2018\u2019\u201a"
SPACES = "\u00a0\u2007\u202f\u200b\u2060\ufeff\u00ad"
"""No-break spaces, and characters that have no width."""

# The characters, their name, and what was meant. Those that do the most harm come first.
_KINDS = (
    ("\u2013", "an en dash", "-"),
    ("\u2014", "an em dash", "--"),
    (DASHES, "a typographic dash", "-"),
    (QUOTES[:3], "a curly quote", '"'),
    (QUOTES[3:], "a curly quote", "'"),
    (SPACES[:3], "a no-break space", " "),
    (SPACES[3:], "an invisible character", ""),
)
_REPAIRS = {"-": "type - or -- in its place", " ": "type a space in its place", "": "delete it"}
_AS_TYPED = {ord(character): meant for characters, _, meant in reversed(_KINDS) for character in characters}


def describe(text: str) -> str | None:
    """Names a pasted character of the text and says what to type, in words that can follow "line 3 has"."""
    for characters, name, meant in _KINDS:
        if found := next((character for character in characters if character in text), None):
            return f"{name} (U+{ord(found):04X}); {_REPAIRS.get(meant, f'type {meant} in its place')}"
    return None


def as_typed(text: str) -> str:
    """Returns the text with a plain character in place of each pasted one."""
    return text.translate(_AS_TYPED)
