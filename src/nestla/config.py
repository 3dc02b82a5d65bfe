"""The reader of model documents, under the path that pyLGM gives it."""

from nestla.app.documents.models import load_model

__all__ = ["load_model"]
