"""Topwork beside its peers, on the same data and machine."""
