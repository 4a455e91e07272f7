"""World Models rollouts."""
