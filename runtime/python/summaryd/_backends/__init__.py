"""One package for each framework. Each keeps its framework's private APIs in internals.py."""
