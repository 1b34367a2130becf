"""Metrics, calibration, result tables, plots and reports. Each module is imported on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["metrics", "plots"])
