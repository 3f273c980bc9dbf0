"""Chat templates, and the control tokens that only they may write."""
