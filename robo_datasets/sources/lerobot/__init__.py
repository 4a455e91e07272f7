"""LeRobot datasets, v2.0 to v3.0, in a folder or on the Hugging Face hub."""
