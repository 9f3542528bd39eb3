"""One run: plan, train, select, score, write. Start at run.py."""
