import sys

from vmapinfo.cli import main

sys.exit(main())
