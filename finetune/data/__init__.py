"""Files, folders and data sets become Examples, with column roles and a split."""
