"""All of the maths, on the array API. Each operation is declared beside its definition."""
