"""Adapters for other libraries. Each library is imported only when its adapter is used."""
