"""Methods that learn from scratch, to show what pretraining is worth."""
