"""The watch, which imports no framework. Backends gather checks, and C++ judges them."""
