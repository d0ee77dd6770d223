"""Loading, planning, running and explaining a network."""
