"""Generic statistics.

Some functions here have an equivalent in `scipy.stats`, which the tests compare them with. Importing it would add
half a second or more to every analysis, so this package uses only NumPy and `scipy.special`.
"""
