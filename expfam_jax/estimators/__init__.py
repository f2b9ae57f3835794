"""The models as scikit-learn estimators. They need the `estimators` extra."""

__all__: list[str] = [
]
