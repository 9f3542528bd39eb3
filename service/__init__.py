"""What users call: the comparison, predictions, reports and the command line."""
