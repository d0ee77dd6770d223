"""The IR: plain data that every other layer shares."""
