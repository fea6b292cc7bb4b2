"""Ray: starting it, placing roles on it, and keeping their workers alive.

Ray reads its settings when it is imported, so `connect` must run before the modules that do.
"""
