"""The watch engine, which imports no framework. Backends gather checks, and C++ judges them."""
