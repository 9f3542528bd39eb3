"""The library: data, encodings, backbones, training and the transfer methods."""
