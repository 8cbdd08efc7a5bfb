"""A forward pass as a small graph of array operations, and its two writers: for ONNX and for C."""
