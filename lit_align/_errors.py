class UserError(ValueError):
    """A mistake that the user can mend. The command line prints its message and no traceback."""
