"""The numerical core: compilation and threads, calculus, linear algebra, design products and marginals.

It knows no table and no model.
"""
