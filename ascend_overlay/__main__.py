import sys

from ascend_overlay.cli.main import main

sys.exit(main())
