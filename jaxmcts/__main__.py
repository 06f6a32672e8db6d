"""`python -m jaxmcts` is the `jaxmcts` command."""

import sys

from jaxmcts.cli import main

if __name__ == "__main__":
    sys.exit(main())
