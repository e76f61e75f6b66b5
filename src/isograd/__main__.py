import sys

from isograd.cli import main

sys.exit(main())
