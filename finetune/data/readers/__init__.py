"""One file for each format. `sources.read` picks the reader."""
