"""Frees the device in sleep, and gives the model new weights. Both build the runner anew."""
