"""One module for each pass. The first few run at load, the rest for each input shape."""
