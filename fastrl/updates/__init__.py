"""The traced mathematics that several algorithms share."""
