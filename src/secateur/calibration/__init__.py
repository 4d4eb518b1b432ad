"""Replay a model on calibration samples, and gather the statistics that the later stages share."""
