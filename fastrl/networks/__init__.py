"""What a network is: its layers and weights, and its forward pass in the kernel and in a graph."""
