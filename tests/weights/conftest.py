from tests.support.checkpoints import quantized  # noqa: F401
