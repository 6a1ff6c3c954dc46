"""Torch on several devices, a process for each."""
