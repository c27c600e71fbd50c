"""Self-supervised speech pre-training. `__init__.pyi` lists the public API; see docs/api.md."""

import lazy_loader

# Each name is imported on its first use, so that `w2v --help` answers without importing torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
