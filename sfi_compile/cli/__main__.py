import sys

from sfi_compile.cli import main

sys.exit(main())
