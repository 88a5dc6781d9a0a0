"""Holds a module for each `method` of --speculative-config, named after it, with its `DRAFTER`."""
