from hookcore._cli import main

raise SystemExit(main())
