"""Network specs, action heads and acting. Nothing here needs TensorFlow."""
