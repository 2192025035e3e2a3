"""BIDS directories, tables and maps, read into a typed cohort."""
