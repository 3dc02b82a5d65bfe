"""This package holds the effects of groups, which are independent or have a known covariance."""
