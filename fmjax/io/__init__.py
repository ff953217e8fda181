"""Files, frames and dicts to tables, and results back to files. Nothing here interprets a cell."""
