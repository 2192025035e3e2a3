"""Nipype interfaces: each loads its inputs, calls one function and saves the result."""

import os

# Nipype asks a server for its latest version unless these are set before it is imported.
os.environ["NIPYPE_NO_ET"] = os.environ["NO_ET"] = "1"
