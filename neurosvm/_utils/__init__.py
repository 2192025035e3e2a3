"""Compilation, threads, caches, logging and resource limits."""
