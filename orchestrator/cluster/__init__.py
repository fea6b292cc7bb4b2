"""Placing roles, keeping their workers alive, and sharing devices: on Ray, or in this process.

Ray reads its settings when it is imported, so `connect` must run before the `ray_` modules load.
"""
