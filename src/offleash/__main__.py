"""`python -m offleash`"""

from offleash.cli.main import main

raise SystemExit(main())
