"""Speed, memory and accuracy measurements. Start with `python -m benchmarks --help`."""
