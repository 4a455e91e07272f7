"""From a source's episodes to records."""
