"""Speed benchmarks. Each yields result rows: dictionaries that `bench --json` prints."""
