"""What a hook is, what it sees as `trainer`, and how it is called."""
