"""One module a suite. Each has `tables(shrink)`, where `shrink` maps a length to the one to use."""
