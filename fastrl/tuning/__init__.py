"""The search for an algorithm's settings, which `fastrl tune` runs."""
