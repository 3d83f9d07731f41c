"""Writes a trained ensemble as one ONNX file."""
