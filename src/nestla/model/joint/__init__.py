"""This package joins the submodels of several responses into one problem."""
