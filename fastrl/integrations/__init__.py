"""Adapters for other libraries."""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["sb3"])
