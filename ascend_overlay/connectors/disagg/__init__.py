"""Prefill/decode disaggregation.

One side issues a lease on a request's blocks, and listens. The other claims the lease, renews its
claim, moves the bytes, and releases it. The prefiller issues when the decoder pulls, and the
decoder when the prefiller pushes. Schedulers exchange leases, and workers exchange bytes.
"""
