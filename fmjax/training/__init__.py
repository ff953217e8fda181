"""The one path from data to a fitted model."""
