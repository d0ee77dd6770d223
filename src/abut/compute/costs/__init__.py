"""The constants of the cost models: one table for each kind of device."""
