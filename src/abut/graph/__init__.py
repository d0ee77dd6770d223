"""Networks: import, operator rules, and one module per pass."""
