"""Release 0.1.0 pickled a `KeyReport` under this module's name, so the name has to resolve."""

from tensorferry._loading.load_into import KeyReport

__all__ = ["KeyReport"]
