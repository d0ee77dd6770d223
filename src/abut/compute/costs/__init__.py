"""The constants from which lowering estimates times, in one table for each kind of device."""
