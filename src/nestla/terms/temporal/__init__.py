"""This package holds the blocks of effects along an ordered index, and distributed lags."""
