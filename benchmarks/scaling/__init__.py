"""The benchmarks of `scripts/check wide`. Each scales its input by the factor `scale`."""
