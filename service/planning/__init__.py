"""What to train with: the backbones, and under a time limit their size and the rows."""
