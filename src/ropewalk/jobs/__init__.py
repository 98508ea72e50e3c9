"""Runs a model over every row of a data set: batch inference and evaluation."""
