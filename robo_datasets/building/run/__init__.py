"""Runs a task on threads, processes or a cluster."""
