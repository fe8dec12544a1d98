"""The parts of speed.py.

`jobs` say what to compare. They import neither torch nor fedct, because a child's peak memory starts at its
parent's. `sides` do the work, each call in a process of its own.
"""
