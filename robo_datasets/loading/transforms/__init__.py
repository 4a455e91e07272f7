"""What is applied to samples as they are loaded."""
