"""From what the user named to raw rows: finding sources, and reading each kind of file."""
