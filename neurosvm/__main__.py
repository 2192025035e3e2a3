"""Entry point of ``python -m neurosvm``."""

from neurosvm.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
