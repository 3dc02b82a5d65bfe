"""The rows of a design matrix, and the products that the engines ask of them."""
