"""How a field's steps become bytes and blocks, and come back."""
