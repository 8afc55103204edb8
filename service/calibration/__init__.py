"""Calibration versions: how one is fitted, judged, stored and put live."""
