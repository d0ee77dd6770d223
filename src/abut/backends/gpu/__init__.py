"""The three GPU back ends: what they share, a renderer for each language, and a runtime each."""
