"""The entry point of `python -m flashpos_bench`."""

from flashpos_bench.cli import main

if __name__ == "__main__":
    main()
