"""Places workers on cards, and connects them."""
