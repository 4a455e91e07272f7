"""From a built dataset to training batches."""
