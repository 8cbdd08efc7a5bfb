"""What an algorithm can do besides its paper: one file for each option, with its settings, state and loss."""
