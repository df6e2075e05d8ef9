"""The `flashpos` command-line tool: correctness checks, benchmarks, tuning, plots and context extension."""
