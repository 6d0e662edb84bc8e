"""Checks that need a real GPU. They use no network, and do not need `datasets` or TRL.

A check takes the device, raises `AssertionError` if something is wrong, and may return figures.
"""

Figures = dict[str, object]
