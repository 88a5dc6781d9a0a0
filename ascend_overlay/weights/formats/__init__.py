"""Holds a reader for each way in which a checkpoint stores a quantized matrix."""
