"""`flashpos bench`: benchmarks flashpos against baseline implementations. `flashpos tune` reuses its timing code."""
