"""The `robo-datasets` command."""
