"""Support code for the five modules at the repository root, which are also imported as `must_da.<module>`."""

from pathlib import Path

# A wheel contains the root modules inside this package. In a clone they are in the parent directory.
if not Path(__file__).with_name("must.py").exists():
    __path__.append(str(Path(__file__).parent.parent))
