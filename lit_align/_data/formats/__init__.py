"""From a raw row to examples: recognising formats, columns and labels."""
