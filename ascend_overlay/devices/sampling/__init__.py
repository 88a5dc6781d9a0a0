"""Samples tokens where the logits are, with no wait for the host.

Every operator here has a kernel for the 310P's AI Core, in the dtypes used. That rules out shifts,
float64, scatters along the vocabulary, and any use of inf. So single elements are read and written
by `index_select`, `index_copy_` and `index_add_` on flat tensors.
"""
