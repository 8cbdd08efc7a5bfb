"""The compiled side of the player. It is the same for all programs, and trusts what the checker has passed."""
