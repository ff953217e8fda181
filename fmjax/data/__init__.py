"""From files and frames to rows of ids and values."""
