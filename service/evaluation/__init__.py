"""Scores, intervals, paired comparisons and findings."""
