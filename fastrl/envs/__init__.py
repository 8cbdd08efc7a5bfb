"""The compiled-environment contract, the built-in environments, and the bridge to and from Gymnasium."""
