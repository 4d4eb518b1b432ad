"""Classifiers: a row of class scores for each sample."""
