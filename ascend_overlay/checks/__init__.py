"""Holds the checks of `doctor` and `selftest`. Whatever loads torch runs in a child process."""
