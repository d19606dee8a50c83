"""One module a command. Each has a `METHOD`, `add_arguments`, and `jobs` to label and measure."""
