"""Exact neighbours for scikit-learn's pipelines. Importing this imports scikit-learn."""

from anygemm.sklearn.neighbors import KNeighborsTransformer

__all__ = ["KNeighborsTransformer"]
