"""Fitting and predicting on Spark's executors. PySpark is imported only by functions that are given a frame."""
