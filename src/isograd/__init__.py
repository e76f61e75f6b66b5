"""isograd post-trains language models: one batch, one gradient, however it is cut."""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each is imported on first use, so that `isograd --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("eval")  # `from isograd import *` must not replace Python's own eval
