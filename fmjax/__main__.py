from fmjax.cli import main

raise SystemExit(main())
