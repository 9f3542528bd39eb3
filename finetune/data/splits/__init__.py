"""The split, and what could make it flatter a score: copies, drift and leaks."""
