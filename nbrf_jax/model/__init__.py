"""The trained model: its networks, prediction, calibration, updates and file format."""
