"""The one training loop, and the solvers that fit heads without it."""
