"""What the tools share: the adapters to each library, reading arrays, and reports."""
