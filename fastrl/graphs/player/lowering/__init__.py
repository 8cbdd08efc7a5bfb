"""From a TensorFlow graph to bytecode. `pipeline` has the passes in their order."""
