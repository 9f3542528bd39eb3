"""A trained model: its network, prediction, saving and loading."""
