"""The parts of a sandwich, which a fit with sampling weights needs before any inference."""

from pointfit.diagnose.sandwich import bread, meat

__all__ = ["bread", "meat"]
