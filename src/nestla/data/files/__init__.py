"""Reading tables from files, and writing results to them."""
