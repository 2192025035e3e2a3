"""Generic file input and output: images, tables, archives, atomic writes and locks."""
