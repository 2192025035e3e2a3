"""Initial alignment, and affine and diffeomorphic registration."""
