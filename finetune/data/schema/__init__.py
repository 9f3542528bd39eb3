"""What each column holds, what it is for, and how its cells are parsed."""
