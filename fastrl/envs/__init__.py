"""The compiled-environment contract, the built-in environments, and the bridge to and from Gymnasium."""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["wrappers"])
