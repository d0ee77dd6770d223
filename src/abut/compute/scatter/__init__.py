"""Writing at positions that come from data."""
