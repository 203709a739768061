"""The doctor, the benchmark, the largest batch, and checking a conversion."""
