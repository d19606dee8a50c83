"""The public functions: their documentation, and the checks of their arguments."""
