"""Implements the operators in plain torch, which runs on any device."""
