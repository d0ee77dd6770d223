"""Plain data that every other layer shares."""
