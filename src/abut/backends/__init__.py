"""For each kind of device, a renderer of the kernel language and a runtime."""
