"""Results out, and commands in."""
