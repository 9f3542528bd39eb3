"""Rows become tensors. Baselines and pretrained methods share this code."""
