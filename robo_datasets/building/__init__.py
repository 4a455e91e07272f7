"""From a source to a published TFDS folder."""
