"""The Ascend chips. Importing a module of this package imports torch_npu."""
