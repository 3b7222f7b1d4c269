"""`python -m qlayers`."""

import sys

from qlayers.cli import main

if __name__ == "__main__":
    sys.exit(main())
