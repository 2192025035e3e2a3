"""The algorithms of the subject level. Each treats the sessions alike, so that none is favoured."""
