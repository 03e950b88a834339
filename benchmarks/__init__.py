"""Side-by-side timings. Run `python -m benchmarks --help`; docs/performance.md has the results."""
