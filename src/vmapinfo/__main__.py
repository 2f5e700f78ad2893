import sys

from vmapinfo._cli import main

sys.exit(main())
