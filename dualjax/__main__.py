"""`python -m dualjax` is the `dualjax` command."""

import sys

from dualjax.cli import main

if __name__ == "__main__":
    sys.exit(main())
