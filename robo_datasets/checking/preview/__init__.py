"""Shows a dataset as a video, a contact sheet or a page."""
