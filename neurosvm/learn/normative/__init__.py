"""Normative models: the distribution of each feature in a reference sample, and each subject's deviation from it."""
