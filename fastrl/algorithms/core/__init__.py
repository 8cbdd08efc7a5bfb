"""What all algorithms share: settings, the training loop and checkpoints."""
