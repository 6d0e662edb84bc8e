"""Which samples form a step, and which rank and forward takes each of their tokens.

All of it is pure functions of lengths and ids. So every rank works out the same plan without asking
the others, and no model is needed.
"""
