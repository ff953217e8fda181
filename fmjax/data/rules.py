"""The version of the rules for reading cells. A stored model keeps those that it was trained with.

Version 1 is that of releases 0.1.0 and 0.2.0. It differs from version 2 in these ways:

- `NA` and an empty cell are different categories, and a value has no other spellings.
- Spaces, brackets and underscores anywhere in a number are ignored.
- Each batch of rows chooses its own decimal mark and date format.
- Only square brackets enclose a list.

A checkpoint of those releases holds no encoder, so resuming one also infers column types as they
did: without vectors, free text, units, or a size for whole numbers that look like codes.
"""

RULES = 2


class BadValue(Exception):
    """(a cell's value, the cause). Whoever knows the rows makes an InputError with its place."""
