"""Prefill/decode disaggregation.

One side issues a ticket for a request's blocks, and listens. The other claims the ticket, keeps the
claim alive, moves the bytes, and releases it. The prefiller issues when the decoder pulls, and the
decoder when the prefiller pushes. Schedulers exchange tickets, and workers bytes.
"""
