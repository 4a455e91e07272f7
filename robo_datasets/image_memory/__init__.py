"""Image-memory replay buffers from DVD and BEE."""
