"""Users' tables: their columns, their levels and their files."""
