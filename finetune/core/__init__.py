"""Options, errors, events, the time budget and files. Nothing here imports PyTorch."""
