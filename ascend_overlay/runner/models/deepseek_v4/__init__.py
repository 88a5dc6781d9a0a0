"""Implements DeepSeek-V4. The front end imports `config`, so nothing is imported here."""
