"""Tells whether a dataset is whole and fit to train on."""
