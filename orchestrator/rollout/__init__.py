"""Trajectories on their way from a prompt to a step: admission, scoring and the buffer."""
