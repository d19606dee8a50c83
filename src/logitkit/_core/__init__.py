"""What every layer shares: types, rows, the record of an operation, alignment and errors."""
