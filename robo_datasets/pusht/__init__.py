"""PushT demonstrations from Diffusion Policy."""
