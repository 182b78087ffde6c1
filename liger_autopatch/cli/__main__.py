import sys

from liger_autopatch.cli import main

sys.exit(main())
