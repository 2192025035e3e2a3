"""Templates and atlases. README.md gives their sources and licences."""
