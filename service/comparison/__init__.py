"""Run the methods on one split, and weigh the evidence."""
