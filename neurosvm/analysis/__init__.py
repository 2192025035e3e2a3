"""From a cohort and settings to typed results, with no files and no printing."""
